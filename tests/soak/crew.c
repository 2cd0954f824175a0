#include "crew.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <libgen.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "base/random.h"
#include "base/util.h"
#include "holdings.h"

#define WATCH_NS (2 * NS_PER_MS)
#define MAX_CHILDREN (4 * WORKERS)
#define UROCE "../../bin/uroce"

/* One alone might hit bytes that are overwritten before anybody looks. */
#define FLIPS "flip 2,flip 5,flip 9,flip 14,flip 20,flip 27,flip 35,flip 44,flip 54,flip 65,flip 77"

static const struct {
	enum carrier carrier;
	const char *variables[2];
	bool has_fast_memory;
	bool has_idle_thread;
} roles[WORKERS] = {
	{ LOCAL, .has_fast_memory = true },
	{ WIRE, .variables = { "UROCE_WIRE=1" } },
	{ .carrier = LOCAL },
	{ LOCAL, .has_fast_memory = true },
	{ LOCAL, .variables = { "UROCE_DCA=1" }, .has_fast_memory = true, .has_idle_thread = true },
	{ LOCAL, .variables = { "UROCE_NO_PROCESS_VM=1" } },
	{ WIRE, .variables = { "UROCE_DCA=1", "UROCE_FAULT=drop 1%,reorder 1%" } },
};

/* These would change who uses which carrier, or fast memory. Workers inherit any other setting. */
static const char *const overridden[] = { "UROCE_WIRE",	   "UROCE_FAULT",   "UROCE_PCAP",
					  "UROCE_NETWORK", "UROCE_ADDRESS", "UROCE_FAST_MEMORY" };

struct board *board;

static pid_t workers[WORKERS];
static int board_fd;
static volatile sig_atomic_t interrupted;

static size_t list_children(pid_t children[MAX_CHILDREN])
{
	glob_t found = { 0 };
	size_t count = 0;

	glob("/proc/[0-9]*", GLOB_NOSORT, NULL, &found);
	for (size_t i = 0; i < found.gl_pathc && count < MAX_CHILDREN; i++) {
		pid_t pid = strtol(found.gl_pathv[i] + strlen("/proc/"), NULL, 10);

		if (status_number(pid, "PPid:") == getpid())
			children[count++] = pid;
	}
	globfree(&found);
	return count;
}

void give_up(const char *format, ...)
{
	pid_t children[MAX_CHILDREN];
	va_list arguments;
	size_t count;

	va_start(arguments, format);
	vwarnx(format, arguments);
	va_end(arguments);
	board->failed = true;
	/* Their deaths may leave us more. */
	while ((count = list_children(children))) {
		for (size_t i = 0; i < count; i++)
			kill(children[i], SIGKILL);
		for (size_t i = 0; i < count; i++)
			waitpid(children[i], NULL, 0);
	}
	errx(1, "failed, with seed %llu", (unsigned long long)board->seed);
}

static int seat_of(pid_t pid)
{
	for (int seat = 0; seat < WORKERS; seat++) {
		if (workers[seat] == pid)
			return seat;
	}
	return -1;
}

static _Noreturn void report_end(pid_t pid, int status)
{
	const char *who = seat_of(pid) < 0 ? "the agent, or a forked child," : "a worker";

	if (WIFSIGNALED(status))
		give_up("%s with pid %d crashed: %s", who, pid, strsignal(WTERMSIG(status)));
	give_up("%s with pid %d exited with %d", who, pid, WEXITSTATUS(status));
}

void crew_watch(void)
{
	int status;
	pid_t pid;

	while ((pid = waitpid(-1, &status, WNOHANG)) > 0) {
		if (status || seat_of(pid) >= 0)
			report_end(pid, status);
	}
	if (board->failed)
		give_up("a worker found a fault");
	if (interrupted)
		give_up("interrupted");
	sleep_ns(WATCH_NS);
}

static void interrupt(int number)
{
	interrupted = true;
}

void crew_init(void)
{
	char *program = realpath("/proc/self/exe", NULL);
	char fabric[sizeof("soak-0123456789abcdef")];

	board_fd = memfd_create("board", 0);
	if (!program || chdir(dirname(program)) || board_fd < 0 ||
	    ftruncate(board_fd, sizeof(*board)) || prctl(PR_SET_CHILD_SUBREAPER, 1))
		err(1, "cannot start");
	free(program);
	board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED, board_fd, 0);
	if (board == MAP_FAILED)
		err(1, "cannot map the board");
	board->supervisor = getpid();
	for (int seat = 0; seat < WORKERS; seat++) {
		board->seats[seat].carrier = roles[seat].carrier;
		board->seats[seat].has_fast_memory = roles[seat].has_fast_memory;
		board->seats[seat].has_idle_thread = roles[seat].has_idle_thread;
		board->seats[seat].life = 1;
	}

	snprintf(fabric, sizeof(fabric), "soak-%016llx", (unsigned long long)random_u64());
	setenv("UROCE_FABRIC", fabric, true);
	for (size_t i = 0; i < ARRAY_SIZE(overridden); i++)
		unsetenv(overridden[i]);
	signal(SIGINT, interrupt);
	signal(SIGTERM, interrupt);
	signal(SIGHUP, interrupt);
}

static _Noreturn void become_worker(int seat, uint32_t life_now)
{
	char number[] = { '0' + seat, 0 };
	char life[sizeof("4294967295")];

	snprintf(life, sizeof(life), "%u", life_now);
	for (size_t i = 0; i < ARRAY_SIZE(roles[seat].variables) && roles[seat].variables[i]; i++)
		putenv(strdup(roles[seat].variables[i]));
	if (roles[seat].has_fast_memory)
		setenv("UROCE_FAST_MEMORY", "1", true);
	if (seat == WORKERS - 1 && board->sabotage == SABOTAGE_FLIP)
		setenv("UROCE_FAULT", FLIPS, true);
	if (seat == WORKERS - 1 && board->sabotage == SABOTAGE_ERROR)
		setenv("UROCE_FAULT", "wr 20 REM_OP_ERR,wr 40 REM_OP_ERR", true);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	dup2(board_fd, BOARD_FD);
	closefrom(BOARD_FD + 1);
	execl(UROCE, UROCE, "run", "--", "./worker", number, life, NULL);
	err(1, "cannot run %s", UROCE);
}

void worker_start(int seat)
{
	uint32_t life = board->seats[seat].life;
	pid_t pid = fork();

	if (pid < 0)
		give_up("cannot fork: %s", strerror(errno));
	if (pid == 0)
		become_worker(seat, life);
	workers[seat] = pid;
}

static void kill_child(pid_t pid)
{
	int status = 0;

	kill(pid, SIGKILL);
	waitpid(pid, &status, 0);
	if (!WIFSIGNALED(status) || WTERMSIG(status) != SIGKILL)
		report_end(pid, status);
}

void worker_restart(int seat)
{
	board->seats[seat].life++;
	kill_child(workers[seat]);
	worker_start(seat);
}

pid_t worker_pid(int seat)
{
	return workers[seat];
}

void worker_order(int seat, enum order order)
{
	if (order == ORDER_HAND_OVER || order == ORDER_LEAVE)
		workers[seat] = 0;
	board->seats[seat].order = order;
	AWAIT(board->seats[seat].order == ORDER_NONE, "hang: worker %d does not finish order %d",
	      seat, order)
	if (order == ORDER_HAND_OVER)
		workers[seat] = board->seats[seat].heir;
}

static bool has_stopped(pid_t pid)
{
	siginfo_t info = { 0 };

	return waitid(P_PID, pid, &info, WSTOPPED | WNOHANG) == 0 && info.si_pid;
}

void worker_stop_in_copy(int seat)
{
	worker_order(seat, ORDER_STOP_IN_COPY);
	AWAIT(has_stopped(workers[seat]), "hang: worker %d does not stop", seat)
}

/* Between orders, any other child is an agent, or on its way to start one or to be reaped. */
static pid_t only_other_child(void)
{
	pid_t children[MAX_CHILDREN], other = 0;
	size_t count = list_children(children);

	for (size_t i = 0; i < count; i++) {
		if (seat_of(children[i]) < 0)
			other = children[i];
	}
	return count == WORKERS + 1 ? other : 0;
}

static pid_t agent;

pid_t agent_pid(void)
{
	AWAIT(agent || (agent = only_other_child()), "there is not exactly one agent")
	return agent;
}

void agent_kill(void)
{
	pid_t pid = agent_pid();

	board->era++;
	kill_child(pid);
	board->era++;
	agent = 0;
}

static bool has_children(void)
{
	siginfo_t info;

	return waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0;
}

void crew_dismiss(void)
{
	for (int seat = 0; seat < WORKERS; seat++)
		worker_order(seat, ORDER_LEAVE);
	AWAIT(!has_children(), "leak: a process lives on after the workers have left")
}
