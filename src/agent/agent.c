#include "agent/agent.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "agent/fabric.h"
#include "base/fd.h"
#include "base/log.h"

/* Long enough to span the gap between the programs of a script. */
#define LINGER_NS (2 * NS_PER_S)

struct agent {
	struct fabric fabric;
	struct source listener;
	struct source signals;
	struct source timers;
	bool stopping;
	int spare; /* Given up to turn a process away when no other descriptor is left. */
};

static bool has_hung_up(int socket)
{
	return poll(&(struct pollfd){ .fd = socket }, 1, 0) > 0;
}

/* Says whether the member's turn goes on: its end must not queue anew behind each unread mail. */
static bool serve_one(struct fabric *fabric, struct member *member)
{
	struct source *source = &member->socket;
	struct mail request;
	struct mail answer = { 0 };
	int error = mail_receive(source->fd, &request);

	if (error == -EPIPE || error == -EAGAIN) {
		fabric_remove(fabric, member);
		return false;
	}
	fabric_watch_next_request(fabric, source);
	answer.body.type = request.body.type;
	answer.body.error = error ? error : fabric_serve(fabric, member, &request, &answer);
	mail_close(&request);
	if (request.body.type == MAIL_WAKE || request.body.type == MAIL_XRC_RING)
		return has_hung_up(source->fd);

	error = mail_send(source->fd, &answer);
	if (request.body.type == MAIL_JOIN && !answer.body.error)
		fd_close(answer.fds[1]);
	if (error && answer.fd_count) {
		answer.body.error = error;
		answer.fd_count = 0;
		error = mail_send(source->fd, &answer);
	}
	if (error)
		fabric_remove(fabric, member);
	return false;
}

static void serve(struct fabric *fabric, struct source *source)
{
	while (serve_one(fabric, container_of(source, struct member, socket)))
		continue;
}

static void bury(struct fabric *fabric, struct source *source)
{
	fabric_remove(fabric, container_of(source, struct member, pidfd));
}

static void turn_away(struct agent *agent)
{
	close(agent->spare);
	close(accept(agent->listener.fd, NULL, NULL));
	agent->spare = dup(agent->fabric.epoll);
}

static void admit(struct fabric *fabric, struct source *source)
{
	int socket = fd_adopt(accept4(source->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
	pid_t pid;

	if (socket == -EMFILE || socket == -ENFILE)
		turn_away(container_of(source, struct agent, listener));
	if (socket < 0)
		return;

	struct member *member =
		mailbox_check_user(socket, &pid) ? NULL : calloc(1, sizeof(*member));

	if (!member) {
		fd_close(socket);
		return;
	}
	member->socket = (struct source){ socket, serve };
	member->bypass.fd = -1;
	/* A child made without fork()'s handlers would keep the socket of a dead process open. */
	member->pidfd = (struct source){ fd_adopt(syscall(SYS_pidfd_open, pid, 0)), bury };
	list_append(&fabric->connections, &member->node);
	if (fabric_watch_first_request(fabric, &member->socket) ||
	    (member->pidfd.fd >= 0 && fabric_watch(fabric, &member->pidfd)))
		fabric_remove(fabric, member);
}

static void stop(struct fabric *fabric, struct source *source)
{
	container_of(source, struct agent, signals)->stopping = true;
}

static void run_timers(struct fabric *fabric, struct source *source)
{
	timers_run(&fabric->timers, clock_now_ns());
}

/* Packets do not put off the end: anyone can send those. */
static void loop(struct agent *agent, bool on_demand)
{
	uint64_t end_ns = NEVER_NS;

	while (!agent->stopping) {
		uint64_t now_ns = clock_now_ns();
		struct epoll_event event;

		if (!on_demand || !list_is_empty(&agent->fabric.connections))
			end_ns = NEVER_NS;
		else if (end_ns == NEVER_NS)
			end_ns = now_ns + LINGER_NS;
		if (now_ns >= end_ns)
			return;

		int wait_ms = end_ns == NEVER_NS ? -1 : (int)((end_ns - now_ns) / NS_PER_MS) + 1;

		if (epoll_wait(agent->fabric.epoll, &event, 1, wait_ms) > 0) {
			struct source *source = event.data.ptr;

			source->ready(&agent->fabric, source);
		}
	}
}

static int raise_limit(int resource)
{
	struct rlimit limit;

	getrlimit(resource, &limit);
	limit.rlim_cur = limit.rlim_max;
	return setrlimit(resource, &limit);
}

/* It serves every process, whatever the limits of the first, and must pin no directory. */
static int prepare_process(void)
{
	if (raise_limit(RLIMIT_NOFILE) || raise_limit(RLIMIT_AS) || raise_limit(RLIMIT_FSIZE))
		return -errno;
	return chdir("/") ? -errno : 0;
}

static int agent_init(struct agent *agent, const struct settings *settings)
{
	struct fabric *fabric = &agent->fabric;
	int error = prepare_process() ?: fabric_init(fabric, settings);
	sigset_t stops;

	if (error)
		return error;
	sigemptyset(&stops);
	sigaddset(&stops, SIGINT);
	sigaddset(&stops, SIGTERM);
	sigprocmask(SIG_BLOCK, &stops, NULL);
	agent->signals = (struct source){ signalfd(-1, &stops, SFD_CLOEXEC), stop };
	agent->timers = (struct source){ fabric->timers.fd, run_timers };
	agent->spare = dup(fabric->epoll);
	if (agent->signals.fd < 0 || agent->spare < 0 ||
	    fcntl(agent->listener.fd, F_SETFL, O_NONBLOCK))
		return -errno;
	error = fabric_watch(fabric, &agent->signals) ?: fabric_watch(fabric, &agent->timers);
	return error ?: fabric_watch(fabric, &agent->listener);
}

int agent_run(const struct settings *settings, int listener)
{
	struct agent agent = { .listener = { listener < 0 ? mailbox_listen(settings) : listener,
					     admit } };
	int error = agent.listener.fd < 0 ? agent.listener.fd : agent_init(&agent, settings);

	if (error == -EADDRINUSE)
		log_error("this fabric already has an agent; choose another with --fabric");
	else if (error)
		log_error("cannot start the agent: %s", strerror(-error));
	if (error)
		return error;
	loop(&agent, listener >= 0);
	/* First, so that a process which sees the agent go can start another at once. */
	fabric_leave_network(&agent.fabric);
	close(agent.listener.fd);
	fabric_destroy(&agent.fabric);
	return 0;
}
