/* The soak's supervisor: it disturbs the workers and their agent, and looks for hangs and leaks. */
#include <err.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/chance.h"
#include "base/util.h"
#include "crew.h"
#include "holdings.h"

#define USAGE                                                                                      \
	"usage: soak [--seconds N] [--seed N] [--pace MS] [--patience SECONDS]\n"                  \
	"            [--sabotage flip|error|lose|double|hang|leak]"

#define MAX_SECONDS 1000000
#define MAX_PACE_MS 100
#define REPORT_NS (10 * NS_PER_S)
#define TURNS_TO_SHOW_LIFE 3
#define SHORT_PAUSE_NS (30 * NS_PER_MS)
#define LONG_PAUSE_NS (300 * NS_PER_MS) /* Longer than a revoker waits for a sleeper. */

/* These seats, one for each carrier, are never restarted, so that what they leak adds up. */
#define VETERANS 2

/* What a process needs depends on how many live, not on how many have lived. */
static const struct holdings ceiling = {
	.descriptors = 20 + 10 * WORKERS,
	.shared_mappings = 6 + 2 * WORKERS,
	.fast_mappings = 12 * WORKERS,
	.threads = 2,
	.memory_kib = 120 << 10, /* In time that has the whole table of XRC receive QPs, 24 MiB. */
};

static struct chance chance;
static struct holdings peak;
static bool spares_agent;

static uint64_t below(uint64_t limit)
{
	return chance_draw(&chance) % limit;
}

static int any_recruit(void)
{
	return VETERANS + below(WORKERS - VETERANS);
}

static void pause_up_to(uint64_t limit_ns)
{
	for (uint64_t end_ns = clock_now_ns() + below(limit_ns); clock_now_ns() < end_ns;)
		crew_watch();
}

static void await_workers_except(int stopped)
{
	uint64_t goals[WORKERS];

	for (int i = 0; i < WORKERS; i++)
		goals[i] = board->seats[i].turns + TURNS_TO_SHOW_LIFE;
	for (int i = 0; i < WORKERS; i++) {
		const struct seat *seat = &board->seats[i];

		AWAIT(i == stopped || (seat->ready_life == seat->life &&
				       seat->ready_era == board->era && seat->turns >= goals[i]),
		      "hang: worker %d stands still%s", i,
		      stopped < 0 ? "" : " while another is stopped")
	}
}

/* The others must go on meanwhile. A direct copy is too short for our signal to meet it. */
static void hold(int seat)
{
	if (board->seats[seat].has_fast_memory && below(4))
		worker_stop_in_copy(seat);
	else
		kill(worker_pid(seat), SIGSTOP);
	pause_up_to(below(4) ? SHORT_PAUSE_NS : LONG_PAUSE_NS);
	await_workers_except(seat);
}

static void stop_worker(void)
{
	int seat = below(WORKERS);

	hold(seat);
	kill(worker_pid(seat), SIGCONT);
}

/* Its successor may die too, while it starts. */
static void kill_worker(void)
{
	int seat = any_recruit();

	worker_restart(seat);
	if (below(2)) {
		pause_up_to(SHORT_PAUSE_NS / 3);
		worker_restart(seat);
	}
}

static void kill_stopped_worker(void)
{
	int seat = any_recruit();

	hold(seat);
	worker_restart(seat);
}

static void fork_worker(void)
{
	worker_order(below(WORKERS), ORDER_FORK);
}

static void hand_over(void)
{
	worker_order(any_recruit(), ORDER_HAND_OVER);
}

static void reopen(void)
{
	worker_order(any_recruit(), ORDER_REOPEN);
}

static void stop_agent(void)
{
	pid_t agent = agent_pid();

	kill(agent, SIGSTOP);
	if (below(2))
		worker_restart(any_recruit());
	pause_up_to(SHORT_PAUSE_NS);
	kill(agent, SIGCONT);
}

static void kill_agent(void)
{
	bool takes_a_worker = below(2);
	int seat = any_recruit();

	if (spares_agent)
		return;
	agent_kill();
	if (takes_a_worker)
		worker_restart(seat);
}

static bool is_modest(pid_t pid, long own_threads, struct holdings *held)
{
	*held = holdings_of(pid);
	return held->descriptors <= ceiling.descriptors &&
	       held->threads <= ceiling.threads + own_threads &&
	       held->fast_mappings <= ceiling.fast_mappings &&
	       held->shared_mappings <= ceiling.shared_mappings &&
	       held->memory_kib <= ceiling.memory_kib;
}

static void check_holdings(const char *who, pid_t pid, long own_threads)
{
	struct holdings held;

	AWAIT(is_modest(pid, own_threads, &held),
	      "leak: %s with pid %d has %ld descriptors, %ld shared mappings, "
	      "%ld of fast memory, %ld threads, %ld KiB",
	      who, pid, held.descriptors, held.shared_mappings, held.fast_mappings, held.threads,
	      held.memory_kib)
	peak.descriptors = max_u64(peak.descriptors, held.descriptors);
	peak.shared_mappings = max_u64(peak.shared_mappings, held.shared_mappings);
	peak.fast_mappings = max_u64(peak.fast_mappings, held.fast_mappings);
	peak.memory_kib = max_u64(peak.memory_kib, held.memory_kib);
}

/* Every kind of disturbance once, in a random order. */
static void run_round(void)
{
	void (*deck[])(void) = { stop_worker, kill_worker, kill_stopped_worker, fork_worker,
				 hand_over,   reopen,	   stop_agent,		kill_agent };

	for (size_t left = ARRAY_SIZE(deck); left > 0; left--) {
		size_t drawn = below(left);

		pause_up_to(SHORT_PAUSE_NS + 20 * board->pace_ns);
		deck[drawn]();
		deck[drawn] = deck[left - 1];
		await_workers_except(-1);
	}
	for (int seat = 0; seat < WORKERS; seat++)
		check_holdings("a worker", worker_pid(seat), board->seats[seat].has_idle_thread);
	check_holdings("the agent", agent_pid(), 0);
}

static void report(uint64_t elapsed_ns, unsigned int rounds)
{
	printf("%4" PRIu64 " s: %u rounds, %u links, %" PRIu64 " requests, %" PRIu64
	       " MiB, %" PRIu64 " excused errors; at most %ld descriptors, %ld shared mappings, "
	       "%ld of fast memory, %ld MiB\n",
	       elapsed_ns / NS_PER_S, rounds, board->links, board->requests, board->bytes >> 20,
	       board->excused_errors, peak.descriptors, peak.shared_mappings, peak.fast_mappings,
	       peak.memory_kib >> 10);
}

/* A slow machine gets more time, since a run that has left something out proves too little. */
static void require_audits(const char *name, const _Atomic uint64_t audits[CARRIERS], bool has_wire)
{
	for (int carrier = 0; carrier < CARRIERS; carrier++) {
		AWAIT(audits[carrier] || (carrier == WIRE && !has_wire),
		      "hang: no %s link of the kind '%s' has come to its end",
		      carrier_names[carrier], name)
	}
	printf("%-18s%8" PRIu64 "%8" PRIu64 "\n", name, audits[LOCAL], audits[WIRE]);
}

static void soak(uint64_t length_ns)
{
	uint64_t start_ns = clock_now_ns(), report_ns = REPORT_NS, elapsed_ns;
	unsigned int rounds = 0;

	for (int seat = 0; seat < WORKERS; seat++)
		worker_start(seat);
	await_workers_except(-1);
	do {
		run_round();
		rounds++;
		elapsed_ns = clock_now_ns() - start_ns;
		/* Its death resets every process, and would hide a slow leak. */
		spares_agent = elapsed_ns > length_ns / 2;
		if (elapsed_ns > report_ns && elapsed_ns < length_ns) {
			report(elapsed_ns, rounds);
			report_ns += REPORT_NS;
		}
	} while (elapsed_ns < length_ns);
	report(elapsed_ns, rounds);

	printf("%-18s%8s%8s\n", "Links audited", carrier_names[LOCAL], carrier_names[WIRE]);
	for (int transport = 0; transport < TRANSPORTS; transport++)
		require_audits(transport_names[transport], board->audits_by_transport[transport],
			       true);
	for (int key = 0; key < KEY_TYPES; key++)
		require_audits(key_names[key], board->audits_by_key[key], true);
	/* The wire needs one end that is ordinary. */
	for (int pairing = 0; pairing < PAIRINGS; pairing++)
		require_audits(pairing_names[pairing], board->audits_by_pairing[pairing],
			       pairing != MOVED_TO_MOVED);
	crew_dismiss();
}

static uint64_t parse_number(const char *text, uint64_t least, uint64_t most)
{
	char *end;

	errno = 0;

	uint64_t number = strtoull(text, &end, 10);

	if (*text < '0' || *text > '9' || *end || errno || number < least || number > most)
		errx(2, "expected a number from %" PRIu64 " to %" PRIu64 ", not '%s'", least, most,
		     text);
	return number;
}

static enum sabotage parse_sabotage(const char *text)
{
	static const char *const names[SABOTAGES] = { "none",	"flip", "error", "lose",
						      "double", "hang", "leak" };

	for (int sabotage = 0; sabotage < SABOTAGES; sabotage++) {
		if (strcmp(text, names[sabotage]) == 0)
			return sabotage;
	}
	errx(2, USAGE);
}

int main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "seconds", required_argument, NULL, 't' },
		{ "seed", required_argument, NULL, 's' },
		{ "pace", required_argument, NULL, 'p' },
		{ "patience", required_argument, NULL, 'w' },
		{ "sabotage", required_argument, NULL, 'x' },
		{ 0 },
	};
	uint64_t seconds = 600;
	int option;

	setlinebuf(stdout);
	crew_init();
	board->seed = 1;
	board->patience_ns = 30 * NS_PER_S;
	while ((option = getopt_long(argc, argv, "", options, NULL)) != -1) {
		if (option == 't')
			seconds = parse_number(optarg, 0, MAX_SECONDS);
		else if (option == 's')
			board->seed = parse_number(optarg, 0, UINT64_MAX);
		else if (option == 'p')
			board->pace_ns = parse_number(optarg, 0, MAX_PACE_MS) * NS_PER_MS;
		else if (option == 'w')
			board->patience_ns = parse_number(optarg, 1, MAX_SECONDS) * NS_PER_S;
		else if (option == 'x')
			board->sabotage = parse_sabotage(optarg);
		else
			errx(2, USAGE);
	}
	if (optind < argc)
		errx(2, USAGE);

	printf("Soaking for %" PRIu64 " s with seed %" PRIu64 "\n", seconds, board->seed);
	chance_init(&chance, board->seed, 0);
	soak(seconds * NS_PER_S);
	puts("passed");
	return 0;
}
