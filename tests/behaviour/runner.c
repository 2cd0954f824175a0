#include "runner.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "owned.h"

#define MAX_TESTS 512
#define NAME_BYTES 160

/* Waits have deadlines of their own; this ends the program if a verb itself never returns. */
#define WATCHDOG_S 120

static struct CMUnitTest tests[MAX_TESTS];
static char names[MAX_TESTS][NAME_BYTES];
static size_t test_count;

void fail_at(struct place place, const char *format, ...)
{
	char message[512];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);
	_assert_true(0, message, place.file, place.line);
	abort();
}

static int test_begin(__attribute__((unused)) void **state)
{
	alarm(WATCHDOG_S);
	return 0;
}

static int test_end(__attribute__((unused)) void **state)
{
	return destroy_all();
}

void test_register(const char *name, const char *row_name, CMUnitTestFunction run, const void *row)
{
	if (test_count == MAX_TESTS) {
		fputs("too many tests in one file\n", stderr);
		abort();
	}
	snprintf(names[test_count], NAME_BYTES, "%s%s%s", name, row_name ? ": " : "",
		 row_name ? row_name : "");
	tests[test_count] = (struct CMUnitTest){
		.name = names[test_count],
		.test_func = run,
		.setup_func = test_begin,
		.teardown_func = test_end,
		.initial_state = (void *)row,
	};
	test_count++;
}

int main(int argc, char **argv)
{
	if (argc > 1)
		cmocka_set_test_filter(argv[1]);

	int failed = _cmocka_run_group_tests(program_invocation_short_name, tests, test_count, NULL,
					     NULL);

	return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
