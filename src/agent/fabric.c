#include "agent/fabric.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>

#include "agent/captures.h"
#include "agent/groups.h"
#include "agent/injections.h"
#include "agent/manager.h"
#include "agent/manager_line.h"
#include "agent/wire.h"
#include "agent/xrc.h"
#include "base/fd.h"
#include "base/ip.h"
#include "base/random.h"
#include "base/shared_file.h"
#include "carrier/tasks.h"

/* The first block holds the special QPs 0 and 1. */
#define FIRST_BLOCK 1
#define LEASABLE_BLOCKS (XRC_FIRST_QPN / QPN_BLOCK_SIZE - FIRST_BLOCK)

static int watch(struct fabric *fabric, int operation, struct source *source, uint32_t events)
{
	struct epoll_event event = { .events = events, .data.ptr = source };

	return epoll_ctl(fabric->epoll, operation, source->fd, &event) ? -errno : 0;
}

int fabric_watch(struct fabric *fabric, struct source *source)
{
	return watch(fabric, EPOLL_CTL_ADD, source, EPOLLIN);
}

int fabric_watch_for_room(struct fabric *fabric, struct source *source)
{
	return watch(fabric, EPOLL_CTL_ADD, source, EPOLLOUT);
}

int fabric_watch_first_request(struct fabric *fabric, struct source *source)
{
	return watch(fabric, EPOLL_CTL_ADD, source, EPOLLIN | EPOLLONESHOT);
}

void fabric_watch_next_request(struct fabric *fabric, struct source *source)
{
	watch(fabric, EPOLL_CTL_MOD, source, EPOLLIN | EPOLLONESHOT);
}

void fabric_unwatch(struct fabric *fabric, struct source *source)
{
	epoll_ctl(fabric->epoll, EPOLL_CTL_DEL, source->fd, NULL);
}

void fabric_close(struct fabric *fabric, struct source *source)
{
	if (source->fd >= 0)
		fabric_unwatch(fabric, source);
	fd_close(source->fd);
}

int fabric_init(struct fabric *fabric, const struct settings *settings)
{
	fabric->settings = *settings;
	fabric->epoll = epoll_create1(EPOLL_CLOEXEC);
	if (fabric->epoll < 0 || timers_init(&fabric->timers))
		return -errno;
	list_init(&fabric->endpoints);
	list_init(&fabric->connections);
	list_init(&fabric->victims);
	/* At random, so that a number left over from an earlier run seldom finds a QP. */
	fabric->last_block = random_u64() % LEASABLE_BLOCKS;
	fabric->directory_fd = shared_file_create("uroce-directory", sizeof(struct directory));
	if (fabric->directory_fd < 0)
		return fabric->directory_fd;
	fabric->directory = shared_file_map(fabric->directory_fd, 0, sizeof(struct directory));
	return fabric->directory ? 0 : -errno;
}

static void member_free(struct fabric *fabric, struct member *member)
{
	for (uint32_t i = 0; i < member->channel_places; i++) {
		if (member->channels[i].handle)
			fd_close(member->channels[i].fd);
	}
	for (int i = 0; member->process && i < MEMBER_FDS; i++)
		fd_close(member->fds[i]);
	fabric_close(fabric, &member->pidfd);
	fabric_close(fabric, &member->bypass);
	fabric_close(fabric, &member->socket);
	list_remove(&member->node);
	captures_remove(member);
	free(member->xrc);
	free(member->channels);
	free(member);
}

void fabric_leave_network(struct fabric *fabric)
{
	list_for_each(struct member, member, &fabric->connections, node)
		line_close(fabric, member);
	manager_destroy(fabric);
	wire_destroy(fabric);
}

/* Members that remain are not marked as gone: they may be at work in each other's segments. */
void fabric_destroy(struct fabric *fabric)
{
	list_for_each(struct member, member, &fabric->connections, node)
		member_free(fabric, member);
	xrc_destroy(fabric);
	injections_destroy(fabric);
	munmap(fabric->directory, sizeof(struct directory));
	fd_close(fabric->directory_fd);
}

static void withdraw(struct fabric *fabric, struct member *member)
{
	struct directory *directory = fabric->directory;
	uint32_t slot = member->process % PROCESS_SLOTS;

	xrc_forget(fabric, member);
	groups_forget(directory, member->process);
	for (uint32_t block = 0; block < QPN_BLOCKS; block++) {
		if (directory->block_owners[block] == member->process)
			directory->block_owners[block] = 0;
	}
	fabric->members[slot] = NULL;
	directory->processes[slot] = 0;
	directory->departures++;
	wire_forget(fabric, member->process);
	list_for_each(struct member, other, &fabric->connections, node) {
		if (other->is_paired[slot])
			eventfd_signal(other->fds[MEMBER_DOORBELL], 1);
		other->is_paired[slot] = false;
	}
}

void fabric_remove(struct fabric *fabric, struct member *member)
{
	if (member->process)
		wire_execute_testaments(fabric, member);
	line_close(fabric, member);
	if (member->process)
		withdraw(fabric, member);
	member_free(fabric, member);
}

void fabric_count_drop(struct fabric *fabric, enum drop_reason reason,
		       const struct in6_addr *source, uint32_t qpn)
{
	struct agent_drop *drop = &fabric->directory->agent_drops[reason];

	directory_count_drop(fabric->directory, reason);
	if (!reason || drop->state != AGENT_DROP_NONE)
		return;
	drop->qpn = qpn;
	drop->source = *source;
	drop->state = AGENT_DROP_TOLD;
	list_for_each(struct member, member, &fabric->connections, node) {
		if (member->flags & MEMBER_EXPLAINS) {
			drop->state = AGENT_DROP_UNTOLD;
			eventfd_signal(member->fds[MEMBER_DOORBELL], 1);
			return;
		}
	}
}

static void attach_fds(struct mail *answer, const int *fds, unsigned int count)
{
	memcpy(answer->fds, fds, count * sizeof(*fds));
	answer->fd_count = count;
}

static uint32_t vacant_process(struct fabric *fabric)
{
	for (uint32_t tries = 0; tries <= PROCESS_SLOTS; tries++) {
		uint32_t process = ++fabric->last_process % (UINT32_C(1) << PROCESS_ID_BITS);

		if (process && !fabric->members[process % PROCESS_SLOTS])
			return process;
	}
	return 0;
}

static int join(struct fabric *fabric, struct member *member, struct mail *request,
		struct mail *answer)
{
	uint32_t process = vacant_process(fabric);
	uint32_t slot = process % PROCESS_SLOTS;

	if (request->fd_count != MEMBER_FDS || member->bypass.fd >= 0 ||
	    (request->body.number &
	     ~(MEMBER_NETWORK | MEMBER_NEEDS_WIRE | MEMBER_EXPLAINS | MEMBER_WAITS)))
		return -EINVAL;

	int bypass = process ? wire_open_bypass(fabric, member) : -EUSERS;

	if (bypass < 0)
		return bypass;
	member->process = process;
	member->flags = request->body.number;
	memcpy(member->fds, request->fds, sizeof(member->fds));
	request->fd_count = 0;
	fabric->members[slot] = member;
	fabric->directory->needs_wire[slot] = member->flags & MEMBER_NEEDS_WIRE;
	injections_greet(fabric, member);
	for (int reason = 0; (member->flags & MEMBER_EXPLAINS) && reason < DROP_REASONS; reason++)
		swap_if(&fabric->directory->agent_drops[reason].state, AGENT_DROP_TOLD,
			AGENT_DROP_NONE);
	fabric->directory->processes[slot] = process;
	answer->body.process = process;
	attach_fds(answer, (int[]){ fabric->directory_fd, bypass }, 2);
	return 0;
}

static int lease(struct fabric *fabric, const struct member *member, struct mail *answer)
{
	for (uint32_t tries = 0; tries < LEASABLE_BLOCKS; tries++) {
		fabric->last_block = (fabric->last_block + 1) % LEASABLE_BLOCKS;
		answer->body.number = FIRST_BLOCK + fabric->last_block;
		if (swap_if(&fabric->directory->block_owners[answer->body.number], 0,
			    member->process)) {
			wire_steer(fabric);
			return 0;
		}
	}
	return -ENOMEM;
}

static int add_channel(struct member *member, struct mail *request, struct mail *answer)
{
	uint32_t index = 0;

	if (request->fd_count != 1)
		return -EINVAL;
	while (index < member->channel_places && member->channels[index].handle)
		index++;
	if (index == member->channel_places) {
		struct member_channel *grown =
			reallocarray(member->channels, index + 1, sizeof(*grown));

		if (!grown)
			return -ENOMEM;
		member->channels = grown;
		member->channel_places++;
	}
	member->channels_added = member->channels_added % UINT32_MAX + 1;
	answer->body.handle = (uint64_t)member->channels_added << 32 | index;
	member->channels[index] = (struct member_channel){ answer->body.handle, request->fds[0] };
	request->fd_count = 0;
	return 0;
}

static struct member_channel *find_channel(const struct member *member, uint64_t handle)
{
	uint32_t index = (uint32_t)handle;

	return handle && index < member->channel_places && member->channels[index].handle == handle
		       ? &member->channels[index]
		       : NULL;
}

static int remove_channel(struct member *member, uint64_t handle)
{
	struct member_channel *channel = find_channel(member, handle);

	if (!channel)
		return -ENOENT;
	fd_close(channel->fd);
	channel->handle = 0;
	return 0;
}

static int get_channel(const struct member *owner, uint64_t handle, struct mail *answer)
{
	const struct member_channel *channel = find_channel(owner, handle);

	if (!channel)
		return -ENOENT;
	attach_fds(answer, &channel->fd, 1);
	return 0;
}

/* The requests that name another process. */
static int serve_about(struct fabric *fabric, struct member *member,
		       const struct mail_body *request, struct mail *answer)
{
	struct member *other = fabric_member(fabric, request->process);

	if (!other)
		return -ESRCH;
	if (request->type == MAIL_CHANNEL_GET)
		return get_channel(other, request->handle, answer);
	if (request->type == MAIL_IS_HALTED) {
		answer->body.number = tasks_are_halted(other->fds[MEMBER_TASKS], request->number);
	} else if (request->type == MAIL_WAKE) {
		eventfd_signal(other->fds[MEMBER_DOORBELL], 1);
	} else if (request->type == MAIL_INSPECT) {
		attach_fds(answer, &other->fds[MEMBER_SEGMENT], 1);
	} else {
		member->is_paired[other->process % PROCESS_SLOTS] = true;
		other->is_paired[member->process % PROCESS_SLOTS] = true;
		attach_fds(answer, other->fds, PEER_FDS);
	}
	return 0;
}

static int change_group(struct fabric *fabric, const struct member *member,
			const struct mail_body *request)
{
	int error = 0;

	if (!ip_is_multicast(&request->address))
		return -EINVAL;
	if (request->type == MAIL_GROUP_JOIN && (member->flags & MEMBER_NETWORK))
		error = wire_join_group(fabric, &request->address);
	if (!error)
		error = (request->type == MAIL_GROUP_JOIN ? groups_join : groups_leave)(
			fabric->directory, member->process, &request->address, request->number);
	wire_prune_groups(fabric);
	return error;
}

static int open_socket(struct fabric *fabric, const struct member *member,
		       const struct mail_body *request, struct mail *answer)
{
	if (!request->number && !(member->flags & MEMBER_NETWORK))
		return -EPERM;
	return wire_open(fabric, &request->address, request->number,
			 request->type == MAIL_SOCKET ? member : NULL, answer);
}

static bool is_for_anyone(uint32_t type)
{
	return type == MAIL_DIRECTORY || type == MAIL_INSPECT || type == MAIL_INJECT ||
	       type == MAIL_PORT_STATE || type == MAIL_XRC_TABLE;
}

int fabric_serve(struct fabric *fabric, struct member *member, struct mail *request,
		 struct mail *answer)
{
	const struct mail_body *body = &request->body;

	/* Joining comes first, and once. */
	if (body->error ||
	    (!is_for_anyone(body->type) && (body->type == MAIL_JOIN) != !member->process))
		return -EINVAL;

	switch ((enum mail_type)body->type) {
	case MAIL_JOIN:
		return join(fabric, member, request, answer);
	case MAIL_PEER:
	case MAIL_IS_HALTED:
	case MAIL_WAKE:
	case MAIL_CHANNEL_GET:
	case MAIL_INSPECT:
		return serve_about(fabric, member, body, answer);
	case MAIL_LEASE:
		return lease(fabric, member, answer);
	case MAIL_CHANNEL_ADD:
		return add_channel(member, request, answer);
	case MAIL_CHANNEL_REMOVE:
		return remove_channel(member, body->handle);
	case MAIL_GROUP_JOIN:
	case MAIL_GROUP_LEAVE:
		return change_group(fabric, member, body);
	case MAIL_LISTEN:
	case MAIL_SOCKET:
		return open_socket(fabric, member, body, answer);
	case MAIL_CAPTURE:
		return captures_add(member, request);
	case MAIL_CM_LINE:
		return line_open(fabric, member, request);
	case MAIL_XRC_TABLE:
	case MAIL_XRC_DOMAIN_OPEN:
	case MAIL_XRC_DOMAIN_CLOSE:
	case MAIL_XRC_QP_OPEN:
	case MAIL_XRC_QP_CLOSE:
	case MAIL_XRC_RING:
		return xrc_serve(fabric, member, request, answer);
	case MAIL_INJECT:
		return injections_serve(fabric, body, &answer->body);
	case MAIL_PORT_STATE:
		answer->body.number = injections_hold_down(fabric, member);
		return 0;
	case MAIL_DIRECTORY:
		attach_fds(answer, &fabric->directory_fd, 1);
		return 0;
	}
	return -EOPNOTSUPP;
}
