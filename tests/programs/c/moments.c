/* Commands that catch a process, or a completion, at a moment that chance seldom finds. */
#include "peer.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#define POLLS_PER_YIELD 2000

static void wait_in_trap(int number)
{
	static const char notice[] = "trapped=1 errno=0\n";
	int saved = errno;
	char line[64];

	(void)number;
	if (write(STDOUT_FILENO, notice, sizeof(notice) - 1) < 0 ||
	    read(STDIN_FILENO, line, sizeof(line)) <= 0 ||
	    mprotect(peer.memory, 1, PROT_READ | PROT_WRITE))
		_exit(1);
	errno = saved;
}

/*
 * The next request that touches the memory's first page answers "trapped=1", and sleeps in a signal
 * handler. Any further line lets it go on to its real answer.
 */
static int trap(void)
{
	struct sigaction once = { .sa_handler = wait_in_trap, .sa_flags = SA_RESETHAND };

	return sigaction(SIGSEGV, &once, NULL) || mprotect(peer.memory, 1, PROT_NONE) ? errno : 0;
}

static int arm_for_solicited(void)
{
	return ibv_req_notify_cq(peer.receive_cq, 1);
}

/* Spins, to take the entry before its producer has looked at the arming. */
static void snatch_entry(void)
{
	uint64_t deadline_ms = now_ms() + PATIENCE_MS;
	struct ibv_wc wc;

	for (uint64_t polls = 1; ibv_poll_cq(peer.receive_cq, 1, &wc) != 1; polls++) {
		if (polls % POLLS_PER_YIELD == 0) {
			require(now_ms() < deadline_ms);
			sched_yield();
		}
	}
	require(wc.status == IBV_WC_SUCCESS);
}

/* For a time of "ms", lets one SEND at a time into the armed CQ, polls it and awaits its event. */
static int snatch(void)
{
	uint64_t end_ms = now_ms() + argument("ms");

	do {
		require(ibv_req_notify_cq(peer.receive_cq, 0) == 0);
		require(receive_post(named_connection(), 0, argument("bytes")) == 0);
		snatch_entry();
		if (!channel_wait(PATIENCE_MS))
			return ETIMEDOUT;
	} while (now_ms() < end_ms);
	return 0;
}

const struct command moment_commands[] = {
	{ "trap", trap },
	{ "arm_for_solicited", arm_for_solicited },
	{ "snatch", snatch },
	{ 0 },
};
