#include "agent/agent.h"

#include <errno.h>
#include <fcntl.h>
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
#define LINGER_MS 2000

struct agent {
	struct fabric fabric;
	int epoll;
	int listener;
	int signals;
	int spare; /* Given up to turn a process away when no other descriptor is left. */
};

/* @source is a member, or else the address of the agent's descriptor. */
static int watch(struct agent *agent, int fd, void *source)
{
	struct epoll_event event = { .events = EPOLLIN, .data.ptr = source };

	return epoll_ctl(agent->epoll, EPOLL_CTL_ADD, fd, &event) ? -errno : 0;
}

static void turn_away(struct agent *agent)
{
	close(agent->spare);
	close(accept(agent->listener, NULL, NULL));
	agent->spare = dup(agent->epoll);
}

static void admit(struct agent *agent)
{
	int socket = fd_adopt(accept4(agent->listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
	pid_t pid;

	if (socket == -EMFILE || socket == -ENFILE)
		turn_away(agent);
	if (socket < 0)
		return;

	struct member *member =
		mailbox_check_user(socket, &pid) ? NULL : calloc(1, sizeof(*member));

	if (!member) {
		fd_close(socket);
		return;
	}
	member->socket = socket;
	/* A child made without fork()'s handlers would keep the socket of a dead process open. */
	member->pidfd = fd_adopt(syscall(SYS_pidfd_open, pid, 0));
	list_append(&agent->fabric.connections, &member->node);
	if (watch(agent, socket, member) ||
	    (member->pidfd >= 0 && watch(agent, member->pidfd, member)))
		fabric_remove(&agent->fabric, member);
}

static void serve(struct agent *agent, struct member *member)
{
	struct mail request;
	struct mail answer = { 0 };
	int error = mail_receive(member->socket, &request);

	/* With nothing to read, it is the pidfd that woke us. */
	if (error == -EPIPE || error == -EAGAIN) {
		fabric_remove(&agent->fabric, member);
		return;
	}
	answer.body.type = request.body.type;
	answer.body.error = error ? error : fabric_serve(&agent->fabric, member, &request, &answer);
	mail_close(&request);

	error = mail_send(member->socket, &answer);
	if (error && answer.fd_count) {
		answer.body.error = error;
		answer.fd_count = 0;
		error = mail_send(member->socket, &answer);
	}
	if (error)
		fabric_remove(&agent->fabric, member);
}

/* One event at a time, since serving one may free the member that another names. */
static void loop(struct agent *agent, bool on_demand)
{
	for (;;) {
		bool is_idle = on_demand && list_is_empty(&agent->fabric.connections);
		struct epoll_event event;
		int count = epoll_wait(agent->epoll, &event, 1, is_idle ? LINGER_MS : -1);

		if (count < 0)
			continue;
		if (!count || event.data.ptr == &agent->signals)
			return;
		if (event.data.ptr == &agent->listener)
			admit(agent);
		else
			serve(agent, event.data.ptr);
	}
}

/* It holds several descriptors for each process, and must pin no directory. */
static int prepare_process(void)
{
	struct rlimit files;

	getrlimit(RLIMIT_NOFILE, &files);
	files.rlim_cur = files.rlim_max;
	return setrlimit(RLIMIT_NOFILE, &files) || chdir("/") ? -errno : 0;
}

static int agent_init(struct agent *agent)
{
	sigset_t stops;

	sigemptyset(&stops);
	sigaddset(&stops, SIGINT);
	sigaddset(&stops, SIGTERM);
	sigprocmask(SIG_BLOCK, &stops, NULL);
	agent->signals = signalfd(-1, &stops, SFD_CLOEXEC);
	agent->epoll = epoll_create1(EPOLL_CLOEXEC);
	agent->spare = dup(agent->epoll);
	if (agent->signals < 0 || agent->spare < 0 || fcntl(agent->listener, F_SETFL, O_NONBLOCK))
		return -errno;

	int error = watch(agent, agent->signals, &agent->signals);

	if (!error)
		error = watch(agent, agent->listener, &agent->listener);
	if (!error)
		error = prepare_process();
	return error ? error : fabric_init(&agent->fabric);
}

int agent_run(const char *fabric, int listener)
{
	struct agent agent = { .listener = listener < 0 ? mailbox_listen(fabric) : listener };
	int error = agent.listener < 0 ? agent.listener : agent_init(&agent);

	if (error == -EADDRINUSE)
		log_error("this fabric already has an agent; choose another with --fabric");
	else if (error)
		log_error("cannot start the agent: %s", strerror(-error));
	if (error)
		return error;
	loop(&agent, listener >= 0);
	/* First, so that a process which sees the agent go can start another at once. */
	close(agent.listener);
	fabric_destroy(&agent.fabric);
	return 0;
}
