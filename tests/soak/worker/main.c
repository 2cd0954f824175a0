/* A worker's life: its device, its loop, and the supervisor's orders. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "../holdings.h"
#include "support.h"
#include "worker.h"

#define CQ_ENTRIES (2 * WORKERS * DEPTH)
#define IDLE_NS (500 * NS_PER_US)
#define SABOTAGE_PERIOD 200
#define HEAP_SLACK_BYTES (512 << 10) /* malloc() counts its caches as in use. */

/* What docs/fast-memory.md says stays after the device is closed. */
#define LASTING_DESCRIPTORS 3
#define LASTING_MAPPINGS 1

struct board *board;
struct worker worker;

static bool is_armed, is_fatal;

void fault(const struct end *end, const char *format, ...)
{
	va_list arguments;
	char text[256];

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	/* Once the soak has failed, processes are killed with no notice. */
	if (board->failed)
		_exit(1);
	if (end)
		warnx("seat %d, %s %d, link %u (%s, %s, %s): %s", worker.seat,
		      end->is_server ? "server of" : "client of", end->peer, end->link,
		      carrier_names[end->plan.carrier], transport_names[end->plan.transport],
		      key_names[end->plan.key], text);
	else
		warnx("seat %d: %s", worker.seat, text);
	board->failed = true;
	_exit(1);
}

bool is_done(int error, const char *call)
{
	if (error && !agent_was_killed())
		fault(NULL, "unexcused error: %s: %s", call, strerror(error));
	return !error;
}

void expect_bytes(const struct end *end, uint32_t n, const void *found, const void *expected,
		  size_t length)
{
	const uint8_t *ours = found, *theirs = expected;
	size_t at = 0;

	if (memcmp(found, expected, length) == 0)
		return;
	while (at < length - 1 && ours[at] == theirs[at])
		at++;
	fault(end, "wrong byte: %zu of %zu in request %u, of opcode %d, is %02x, not %02x", at,
	      length, n, request_of(&end->plan, n).opcode, ours[at], theirs[at]);
}

static void dispatch(const struct ibv_wc *wc)
{
	union ticket ticket = { wc->wr_id };

	if (ticket.peer >= WORKERS || !ticket.link)
		fault(NULL, "doubled completion: nothing was posted as %#llx",
		      (unsigned long long)wc->wr_id);
	(ticket.is_server ? server_complete : client_complete)(ticket, wc);
}

/* Returns how often the completion is to be seen. */
static int sabotage(const struct ibv_wc *wc)
{
	static unsigned int completions;

	if (!board->sabotage || wc->status != IBV_WC_SUCCESS || ++completions % SABOTAGE_PERIOD)
		return 1;
	if (board->sabotage == SABOTAGE_HANG)
		pause();
	if (board->sabotage == SABOTAGE_LEAK && completions == SABOTAGE_PERIOD)
		eventfd(0, EFD_CLOEXEC);
	return board->sabotage == SABOTAGE_LOSE ? 0 : board->sabotage == SABOTAGE_DOUBLE ? 2 : 1;
}

static int take_completions(void)
{
	struct ibv_wc wcs[CQ_ENTRIES];
	int count = ibv_poll_cq(worker.cq, ARRAY_SIZE(wcs), wcs);

	if (count < 0)
		fault(NULL, "unexcused error: ibv_poll_cq");
	for (int i = 0; i < count; i++) {
		for (int times = sabotage(&wcs[i]); times > 0; times--)
			dispatch(&wcs[i]);
	}
	return count;
}

static void take_event(void)
{
	struct ibv_async_event event;

	if (ibv_get_async_event(worker.context, &event))
		return;

	enum ibv_event_type type = event.event_type;
	bool is_of_qp = type == IBV_EVENT_QP_ACCESS_ERR || type == IBV_EVENT_QP_LAST_WQE_REACHED;
	const struct end *end = is_of_qp ? event.element.qp->qp_context : NULL;

	is_fatal |= type == IBV_EVENT_DEVICE_FATAL;
	if (type != IBV_EVENT_COMM_EST && type != IBV_EVENT_GID_CHANGE && !agent_was_killed() &&
	    !(end && end->is_server && server_expects_errors(end)))
		fault(end, "unexcused error: event: %s", ibv_event_type_str(type));
	ibv_ack_async_event(&event);
}

/* Nothing rings when the board changes, so no wait is long. */
static void wait_for_events(bool is_idle)
{
	struct pollfd fds[] = { { worker.context->async_fd, POLLIN, 0 },
				{ worker.channel->fd, POLLIN, 0 } };
	struct ibv_cq *cq;
	void *context;

	if (is_idle && !is_armed && worker.life % 2)
		is_armed = DONE(ibv_req_notify_cq(worker.cq, 0));
	ppoll(fds, ARRAY_SIZE(fds), &(struct timespec){ .tv_nsec = is_idle ? IDLE_NS : 0 }, NULL);
	if (fds[0].revents)
		take_event();
	if (fds[1].revents && ibv_get_cq_event(worker.channel, &cq, &context) == 0) {
		ibv_ack_cq_events(cq, 1);
		is_armed = false;
	}
}

/* Returns whether any link is left. */
static bool take_turn(void)
{
	bool has_links = false;

	for (int peer = 0; peer < WORKERS; peer++) {
		has_links |= client_turn(peer);
		has_links |= server_turn(peer);
	}
	wait_for_events(take_completions() == 0);
	board->seats[worker.seat].turns++;
	if (board->pace_ns)
		sleep_ns(board->pace_ns);
	return has_links;
}

static bool open_device(void)
{
	struct ibv_port_attr port;

	while ((worker.era = board->era) % 2)
		sleep_ns(IDLE_NS);
	worker.is_closing = is_armed = is_fatal = false;
	if (!MADE(worker.context = ibv_open_device(first_device())) ||
	    !DONE(ibv_query_port(worker.context, PORT, &port)) ||
	    !DONE(ibv_query_gid(worker.context, PORT, GID_INDEX, &worker.gid)))
		return false;
	worker.mtu = port.active_mtu;

	struct ibv_context *context = worker.context;
	struct ibv_ah_attr here = attributes_towards((struct qp_address){ worker.gid, 0 }).ah_attr;

	/* If the agent was killed meanwhile, we cannot tell which one we have. */
	return MADE(worker.pd = ibv_alloc_pd(context)) &&
	       MADE(worker.ah = ibv_create_ah(worker.pd, &here)) &&
	       MADE(worker.null_mr = ibv_alloc_null_mr(worker.pd)) &&
	       MADE(worker.channel = ibv_create_comp_channel(context)) &&
	       MADE(worker.cq = ibv_create_cq(context, CQ_ENTRIES, NULL, worker.channel, 0)) &&
	       MADE(worker.key_cq = ibv_create_cq(context, 1, NULL, NULL, 0)) && key_qp_create() &&
	       fcntl(context->async_fd, F_SETFL, O_NONBLOCK) == 0 &&
	       fcntl(worker.channel->fd, F_SETFL, O_NONBLOCK) == 0 && !agent_was_killed();
}

static size_t heap_bytes(void)
{
	struct mallinfo2 heap = mallinfo2();

	return heap.uordblks + heap.hblkhd;
}

/* The process must be left as it was before it opened the device. */
static void close_device(struct holdings before, size_t heap_before)
{
	RELEASE(ibv_destroy_qp, worker.key_qp);
	RELEASE(ibv_destroy_cq, worker.key_cq);
	RELEASE(ibv_destroy_cq, worker.cq);
	RELEASE(ibv_destroy_comp_channel, worker.channel);
	RELEASE(ibv_dereg_mr, worker.null_mr);
	RELEASE(ibv_destroy_ah, worker.ah);
	RELEASE(ibv_dealloc_pd, worker.pd);
	RELEASE(ibv_close_device, worker.context);

	struct holdings now = holdings_of(getpid());
	long heap = (long)(heap_bytes() - heap_before);

	if (now.descriptors > before.descriptors || now.shared_mappings > before.shared_mappings ||
	    now.fast_mappings > before.fast_mappings || heap > HEAP_SLACK_BYTES)
		fault(NULL,
		      "leak: closing left %ld descriptors, %ld shared mappings, "
		      "%ld of fast memory, %ld bytes",
		      now.descriptors - before.descriptors,
		      now.shared_mappings - before.shared_mappings,
		      now.fast_mappings - before.fast_mappings, heap);
}

/* In the child, which overwrites its copy of every buffer. That must not reach the parent. */
static pid_t fork_worker(void)
{
	pid_t child = fork();

	if (child < 0)
		fault(NULL, "cannot fork: %s", strerror(errno));
	if (child)
		return child;
	if (ibv_alloc_pd(worker.context) || errno != EIO)
		fault(NULL, "an inherited context did not fail with EIO");
	clients_forget();
	servers_forget();
	worker = (struct worker){ .seat = worker.seat };
	return 0;
}

static void fork_and_wait(void)
{
	pid_t child = fork_worker();
	int status;

	if (!child)
		exit(0);
	if (waitpid(child, &status, 0) != child || status)
		fault(NULL, "a forked child ended with status %#x", status);
}

/* The parent exits with its links in use, and its child takes the seat. */
static void hand_over(struct seat *seat)
{
	seat->life++;
	if (fork_worker())
		exit(0);
	for (uint64_t since_ns = clock_now_ns(); getppid() != board->supervisor;
	     sleep_ns(IDLE_NS)) {
		if (clock_now_ns() - since_ns > board->patience_ns)
			fault(NULL, "hang: the parent does not exit");
	}
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	worker.life = seat->life;
	seat->heir = getpid();
	seat->order = ORDER_NONE;
}

/* Returns true when the device is to be closed, and false in an heir, which has none. */
static bool work(struct seat *seat)
{
	seat->ready_era = worker.era;
	seat->ready_life = worker.life;
	while (take_turn() || !worker.is_closing) {
		enum order order = seat->order;

		worker.is_closing = is_fatal || order == ORDER_REOPEN || order == ORDER_LEAVE;
		if (order == ORDER_FORK) {
			fork_and_wait();
			seat->order = ORDER_NONE;
		} else if (order == ORDER_HAND_OVER) {
			hand_over(seat);
			return false;
		}
	}
	return true;
}

static void *idle(void *unused)
{
	for (;;)
		pause();
	return NULL;
}

/* Returns only in an heir. */
static void live(struct seat *seat)
{
	if (seat->has_idle_thread && pthread_create(&(pthread_t){ 0 }, NULL, idle, NULL))
		fault(NULL, "cannot start a thread");
	if (timer_create(CLOCK_MONOTONIC,
			 &(struct sigevent){ .sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGSTOP },
			 &worker.stopper))
		fault(NULL, "cannot make a timer: %s", strerror(errno));

	struct holdings before = holdings_of(getpid());
	size_t heap_before = heap_bytes();

	if (seat->has_fast_memory) {
		before.descriptors += LASTING_DESCRIPTORS;
		before.fast_mappings += LASTING_MAPPINGS;
	}
	while (!open_device() || work(seat)) {
		enum order order = seat->order;

		close_device(before, heap_before);
		if (order == ORDER_REOPEN || order == ORDER_LEAVE)
			seat->order = ORDER_NONE;
		if (order == ORDER_LEAVE)
			exit(0);
	}
}

int main(int argc, char **argv)
{
	board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED, BOARD_FD, 0);
	if (argc != 3 || board == MAP_FAILED)
		errx(2, "only the soak's supervisor starts a worker");
	worker.seat = strtol(argv[1], NULL, 10);
	worker.life = strtoul(argv[2], NULL, 10);
	for (;;)
		live(&board->seats[worker.seat]);
}
