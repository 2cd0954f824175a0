#include "carrier/spawn.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/ip.h"
#include "base/log.h"
#include "base/printable.h"

#define COMMAND_FROM_LIBRARY "../../bin/uroce"
#define LISTENER_FD 3
#define LISTENER_FD_TEXT "3"
#define HELPER_STACK_BYTES (256 * 1024)

/* glibc's other name for clone(). Sanitizers intercept the usual one, and take it for a fork. */
int __clone(int (*function)(void *), void *stack, int flags, void *argument, ...);

struct plan {
	char path[PATH_MAX];
	const struct settings *settings;
	posix_spawn_file_actions_t actions;
	posix_spawnattr_t attributes;
};

/* In a shared mapping, because valgrind turns the helper into a fork and picks its exit status. */
struct helper {
	char stack[HELPER_STACK_BYTES];
	struct plan *plan;
	int error;
};

static void find_command(char path[PATH_MAX])
{
	Dl_info library;

	dladdr(spawn_agent, &library);
	snprintf(path, PATH_MAX, "%.*s" COMMAND_FROM_LIBRARY,
		 (int)(basename(library.dli_fname) - library.dli_fname), library.dli_fname);
}

static int plan_descriptors(posix_spawn_file_actions_t *actions, int listener)
{
	int error = posix_spawn_file_actions_adddup2(actions, listener, LISTENER_FD);

	for (int fd = STDIN_FILENO; !error && fd <= STDERR_FILENO; fd++)
		error = posix_spawn_file_actions_addopen(actions, fd, "/dev/null", O_RDWR, 0);
	return error ? error : posix_spawn_file_actions_addclosefrom_np(actions, LISTENER_FD + 1);
}

static void plan_attributes(posix_spawnattr_t *attributes)
{
	sigset_t signals;

	sigfillset(&signals);
	posix_spawnattr_setsigdefault(attributes, &signals);
	sigemptyset(&signals);
	posix_spawnattr_setsigmask(attributes, &signals);
	posix_spawnattr_setflags(attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF |
						     POSIX_SPAWN_SETSIGMASK);
}

static int helper_main(void *argument)
{
	struct helper *helper = argument;
	struct plan *plan = helper->plan;
	const struct in6_addr *address = settings_address(plan->settings);
	const char *arguments[] = {
		"uroce",
		"agent",
		"--fabric",
		plan->settings->fabric,
		"--listener",
		LISTENER_FD_TEXT,
		address ? "--address" : NULL,
		address ? IP_TEXT(address) : NULL,
		NULL,
	};
	char *environment[] = { NULL };
	pid_t agent;

	helper->error = posix_spawn(&agent, plan->path, &plan->actions, &plan->attributes,
				    (char **)arguments, environment);
	return 0;
}

/*
 * The agent must not be the host's child, which the host would wait for. So a helper starts it and
 * exits. The helper shares our memory, which spares a fork's cost and its handlers, and its exit
 * sends no SIGCHLD. Returns a positive errno.
 */
static int run_helper(struct plan *plan)
{
	struct helper *helper = mmap(NULL, sizeof(*helper), PROT_READ | PROT_WRITE,
				     MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	sigset_t all;
	sigset_t saved;

	if (helper == MAP_FAILED)
		return errno;
	helper->plan = plan;
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &saved);

	pid_t pid = __clone(helper_main, helper->stack + sizeof(helper->stack),
			    CLONE_VM | CLONE_VFORK, helper);

	if (pid < 0)
		helper->error = errno;
	else
		waitpid(pid, NULL, __WALL);
	pthread_sigmask(SIG_SETMASK, &saved, NULL);

	int error = helper->error;

	munmap(helper, sizeof(*helper));
	return error;
}

int spawn_agent(const struct settings *settings, int listener)
{
	struct plan plan = { .settings = settings };

	find_command(plan.path);
	posix_spawn_file_actions_init(&plan.actions);
	posix_spawnattr_init(&plan.attributes);
	plan_attributes(&plan.attributes);

	int error = plan_descriptors(&plan.actions, listener);

	if (!error)
		error = run_helper(&plan);
	posix_spawnattr_destroy(&plan.attributes);
	posix_spawn_file_actions_destroy(&plan.actions);
	if (error)
		log_error("cannot start the agent, '%s': %s; `uroce agent` runs one by hand",
			  PRINTABLE(plan.path), strerror(error));
	return -error;
}
