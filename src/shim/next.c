#include "shim/next.h"

#include <dlfcn.h>
#include <stdatomic.h>

#define NEXT_NAME(name) #name,

static const char *const names[NEXT_COUNT] = { NEXT_FUNCTIONS(NEXT_NAME) };
static void *_Atomic functions[NEXT_COUNT];

void *next_function(enum next_index index)
{
	void *function = atomic_load_explicit(&functions[index], memory_order_relaxed);

	if (!function) {
		function = dlsym(RTLD_NEXT, names[index]);
		atomic_store_explicit(&functions[index], function, memory_order_relaxed);
	}
	return function;
}

/*
 * dlsym() takes the loader's lock and clears dlerror(), which open() in a signal handler or an
 * error path must not do. So only constructors that run before this one look a name up on demand.
 */
__attribute__((constructor)) static void find_all(void)
{
	for (int index = 0; index < NEXT_COUNT; index++)
		next_function(index);
}
