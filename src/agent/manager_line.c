#include "agent/manager_line.h"

#include <errno.h>
#include <search.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "agent/manager.h"
#include "agent/wire.h"
#include "base/ip.h"

#define PLACE_FLAGS (CM_PLACE_REUSES | CM_PLACE_ONE_FAMILY)

struct line {
	struct member *member;
	struct source calls;
	struct source notices; /* Watched for room while some are unsent. */
	struct list unsent; /* A few for each id at most, so a stopped process costs little. */
	struct list ids;
	void *by_handle; /* The ids again, for tsearch(). */
};

struct unsent_notice {
	struct list node;
	struct cm_notice notice;
};

/* What the agent holds for one rdma_cm_id. */
struct line_id {
	uint64_t handle; /* First, so that the id is its own key. */
	struct list node;
	struct line *line;
	struct port_binding binding;
	struct cm_connection *connection;
	uint64_t listener; /* The handle in whose backlog this request waits, or zero. */
	uint32_t backlog_room;
	uint8_t transport;
};

static struct line_id *id_find(struct line *line, uint64_t handle)
{
	struct line_id **found = tfind(&handle, &line->by_handle, cm_compare_handles);

	return found ? *found : NULL;
}

static struct line_id *id_create(struct manager *manager, struct line *line)
{
	struct line_id *id = malloc(sizeof(*id));

	if (!id)
		return NULL;
	*id = (struct line_id){ .handle = ++manager->last_handle, .line = line };
	if (!tsearch(id, &line->by_handle, cm_compare_handles)) {
		free(id);
		return NULL;
	}
	list_init(&id->binding.node);
	list_append(&line->ids, &id->node);
	return id;
}

static void leave_backlog(struct line_id *id)
{
	struct line_id *listener = id_find(id->line, id->listener);

	if (listener)
		listener->backlog_room++;
	id->listener = 0;
}

static void id_release(struct manager *manager, struct line_id *id)
{
	if (id->connection)
		cm_release(&manager->cm, id->connection, clock_now_ns());
	leave_backlog(id);
	tdelete(id, &id->line->by_handle, cm_compare_handles);
	list_remove(&id->binding.node);
	list_remove(&id->node);
	free(id);
}

/* False only if there is no room. A process that has gone is dealt with when its socket says so. */
static bool try_to_send(const struct line *line, const struct cm_notice *notice)
{
	return cm_line_send(line->notices.fd, notice, sizeof(*notice), MSG_DONTWAIT) != -EAGAIN;
}

static void send_unsent(struct fabric *fabric, struct source *source)
{
	struct line *line = container_of(source, struct line, notices);

	list_for_each(struct unsent_notice, unsent, &line->unsent, node) {
		if (!try_to_send(line, &unsent->notice))
			return;
		list_remove(&unsent->node);
		free(unsent);
	}
	fabric_unwatch(fabric, source);
}

static void send_notice(struct fabric *fabric, struct line *line, const struct cm_notice *notice)
{
	bool is_first = list_is_empty(&line->unsent);

	if (is_first && try_to_send(line, notice))
		return;

	struct unsent_notice *unsent = malloc(sizeof(*unsent));

	/* The process then sees its device go, rather than wait for an event that was lost. */
	if (!unsent || (is_first && fabric_watch_for_room(fabric, &line->notices))) {
		shutdown(line->notices.fd, SHUT_RDWR);
		free(unsent);
		return;
	}
	unsent->notice = *notice;
	list_append(&line->unsent, &unsent->node);
}

void line_report(struct cm *cm, struct cm_connection *connection, enum cm_event event,
		 const struct cm_message *message)
{
	struct line_id *id = connection->owner;
	struct cm_notice notice = {
		.handle = id->handle,
		.listener = id->listener,
		.event = event,
		.path = connection->path,
	};

	if (message)
		notice.message = *message;
	send_notice(container_of(cm, struct manager, cm)->fabric, id->line, &notice);
}

enum cm_verdict line_admit(struct cm *cm, struct cm_connection *connection,
			   const struct cm_message *request)
{
	struct manager *manager = container_of(cm, struct manager, cm);
	const struct cm_path *path = &connection->path;
	struct cm_ip_header header = { .destination = path->local };
	bool is_sound = cm_ip_header_parse(request->private_data, &header);
	struct port_binding *binding =
		ports_find(&manager->ports, request->service,
			   path->is_looped ? &header.destination : &path->local, !path->is_looped);

	if (!binding)
		return CM_NO_LISTENER;

	struct line_id *listener = container_of(binding, struct line_id, binding);
	uint32_t process = listener->line->member->process;

	if (manager_is_cut(manager, path->process, process))
		return CM_UNHEARD;
	connection->path.process = process;

	/* Programs judge a peer by the header's addresses, so those must be the packet's. */
	if (!is_sound || request->transport != listener->transport ||
	    (!path->is_looped && (!ip_equal(&header.source, &path->remote) ||
				  !ip_equal(&header.destination, &path->local))))
		return CM_REFUSED;

	struct line_id *id = listener->backlog_room ? id_create(manager, listener->line) : NULL;

	if (!id)
		return CM_BUSY;
	listener->backlog_room--;
	id->listener = listener->handle;
	id->connection = connection;
	connection->owner = id;
	line_report(cm, connection, CM_EVENT_REQUEST, request);
	return CM_ADMITTED;
}

static int serve_bind(struct manager *manager, struct line *line, const struct cm_call *call,
		      struct cm_answer *answer)
{
	struct line_id *id = id_create(manager, line);

	if (!id)
		return -ENOMEM;
	id->binding.place = call->place;
	id->binding.hears_network = line->member->flags & MEMBER_NETWORK;

	int error = ports_bind(&manager->ports, &id->binding);

	if (error) {
		id_release(manager, id);
		return error;
	}
	answer->handle = id->handle;
	answer->port = id->binding.place.port;
	return 0;
}

/* The calls for an id that is bound, and has no connection. */
static int serve_bound(struct manager *manager, struct line_id *id, const struct cm_call *call)
{
	if (id->connection || (id->binding.is_listening && call->type == CM_CALL_CONNECT))
		return -EINVAL;
	if (call->type == CM_CALL_SET_FLAGS) {
		id->binding.place.flags = call->place.flags;
		id->binding.is_listening = false;
		return 0;
	}
	if (call->type == CM_CALL_LISTEN) {
		id->transport = call->message.transport;
		id->backlog_room = min_u64(call->backlog ?: CM_BACKLOG_MAX, CM_BACKLOG_MAX);
		return ports_listen(&manager->ports, &id->binding);
	}
	if (!call->path.is_looped) {
		int error =
			id->binding.hears_network
				? wire_open(manager->fabric, &call->path.local, false, NULL, NULL)
				: -EPERM;

		if (error)
			return error;
	}

	struct cm_path path = call->path;

	path.process = id->line->member->process;
	id->connection = cm_connect(&manager->cm, id, &path, &call->message, clock_now_ns());
	return id->connection ? 0 : -ENOMEM;
}

static int serve_call(struct manager *manager, struct line *line, const struct cm_call *call,
		      struct cm_answer *answer)
{
	struct line_id *id = id_find(line, call->handle);
	struct cm_connection *connection = id ? id->connection : NULL;
	struct cm *cm = &manager->cm;
	uint64_t now_ns = clock_now_ns();

	if ((!id && call->type != CM_CALL_BIND) || (call->place.flags & ~PLACE_FLAGS))
		return -EINVAL;

	switch ((enum cm_call_type)call->type) {
	case CM_CALL_BIND:
		return serve_bind(manager, line, call, answer);
	case CM_CALL_SET_FLAGS:
	case CM_CALL_LISTEN:
	case CM_CALL_CONNECT:
		return serve_bound(manager, id, call);
	case CM_CALL_TAKE:
		leave_backlog(id);
		return 0;
	case CM_CALL_ACCEPT:
		return connection ? cm_accept(cm, connection, &call->message, now_ns) : -EINVAL;
	case CM_CALL_REJECT:
		return connection ? cm_reject(cm, connection, &call->message, now_ns) : -EINVAL;
	case CM_CALL_ESTABLISH:
		return connection ? cm_establish(cm, connection) : -EINVAL;
	case CM_CALL_NOTIFY:
		return connection ? cm_notify(cm, connection, now_ns) : -EINVAL;
	case CM_CALL_DISCONNECT:
		if (connection)
			cm_disconnect(cm, connection, now_ns);
		return connection ? 0 : -EINVAL;
	case CM_CALL_RELEASE:
		id_release(manager, id);
		return 0;
	}
	return -EOPNOTSUPP;
}

static void serve(struct fabric *fabric, struct source *source)
{
	struct line *line = container_of(source, struct line, calls);
	struct cm_answer answer = { 0 };
	struct cm_call call;
	int error = cm_line_receive(source->fd, &call, sizeof(call), MSG_DONTWAIT);

	if (error != -EPIPE && error != -EAGAIN) {
		fabric_watch_next_request(fabric, source);
		answer.error = error ? error : serve_call(fabric->manager, line, &call, &answer);
		manager_settle(fabric->manager);
		error = cm_line_send(source->fd, &answer, sizeof(answer), MSG_DONTWAIT);
	}
	if (error)
		line_close(fabric, line->member);
}

int line_open(struct fabric *fabric, struct member *member, struct mail *request)
{
	if (request->fd_count != CM_LINE_FDS)
		return -EINVAL;

	struct line *line = malloc(sizeof(*line));

	if (!line)
		return -ENOMEM;
	*line = (struct line){
		.member = member,
		.calls = { request->fds[CM_LINE_CALLS], serve },
		.notices = { request->fds[CM_LINE_NOTICES], send_unsent },
	};
	list_init(&line->unsent);
	list_init(&line->ids);

	int error = manager_start(fabric) ?: fabric_watch_first_request(fabric, &line->calls);

	if (error) {
		free(line);
		return error;
	}
	line_close(fabric, member);
	request->fd_count = 0;
	member->line = line;
	return 0;
}

void line_close(struct fabric *fabric, struct member *member)
{
	struct line *line = member->line;

	if (!line)
		return;
	list_for_each(struct line_id, id, &line->ids, node)
		id_release(fabric->manager, id);
	list_for_each(struct unsent_notice, unsent, &line->unsent, node)
		free(unsent);
	fabric_close(fabric, &line->calls);
	fabric_close(fabric, &line->notices);
	free(line);
	member->line = NULL;
	manager_settle(fabric->manager);
}
