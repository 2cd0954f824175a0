#include "transport/port.h"

#include "device/cq.h"
#include "transport/initiator.h"
#include "transport/receiver.h"
#include "transport/sender.h"

/* However small a packet is, it takes this much of its receiver's socket buffer. */
#define PACKET_COST_MIN_BYTES 1024

void port_init(struct port *port, struct nic *nic,
	       void (*set_timer)(struct port *port, struct connection *connection,
				 uint64_t deadline_ns))
{
	*port = (struct port){ .nic = nic, .set_timer = set_timer };
	sessions_init(&port->sessions);
	list_init(&port->holding);
	for (size_t i = 0; i < PORT_WINDOWS; i++)
		window_init(&port->windows[i]);
}

static struct window *window_for(struct port *port, const struct route *route)
{
	return &port->windows[ip_hash(&route->envelope.destination, 0) % PORT_WINDOWS];
}

void port_connect(struct port *port, struct qp *qp, struct connection *connection, uint32_t rq_psn)
{
	connection->qp = qp;
	connection->gate = qp->shared;
	connection->transport = packet_transport_of(qp);
	connection->window = window_for(port, &connection->route);
	list_init(&connection->waiting_node);
	list_init(&connection->holding_node);
	receiver_init(&connection->receiver, rq_psn);
	qp->connection = connection;
}

/* Needs port->lock. */
static void stop_waiting(struct port *port, struct connection *connection)
{
	if (!list_is_empty(&connection->waiting_node))
		port->waiting_count--;
	list_remove(&connection->waiting_node);
}

/* Needs port->lock. */
static void stop_holding(struct port *port, struct connection *connection)
{
	list_remove(&connection->holding_node);
	if (list_is_empty(&port->holding))
		store_relaxed(&port->holding_since_ns, 0);
}

/* Needs port->lock. */
static void charge(struct connection *connection, uint64_t bytes)
{
	connection->window->in_flight_bytes += bytes - connection->charged_bytes;
	connection->charged_bytes = bytes;
}

void port_redirect(struct port *port, struct connection *connection, const struct route *route)
{
	struct window *window = window_for(port, route);

	connection->route = *route;
	if (window == connection->window)
		return;
	spin_lock(&port->lock);
	charge(connection, 0);
	stop_waiting(port, connection);
	connection->window = window;
	spin_unlock(&port->lock);
}

void port_disconnect(struct port *port, struct workspace *workspace, struct qp *qp)
{
	struct connection *connection = qp->connection;

	receiver_stop(workspace, qp);
	workspace_flush(workspace);
	connection->sender.next_psn = connection->sender.unacknowledged_psn;
	connection->tenancy = 0;
	if (connection->is_initiator)
		initiator_abort_run(connection);
	spin_lock(&port->lock);
	charge(connection, 0);
	stop_waiting(port, connection);
	stop_holding(port, connection);
	spin_unlock(&port->lock);
}

/* Brings the window up to date, and returns what the connection may send now. */
static struct turn take_turn(struct port *port, struct qp *qp, bool is_next, uint64_t now_ns)
{
	struct connection *connection = qp->connection;
	struct sender *sender = &connection->sender;
	struct window *window = connection->window;
	uint32_t cost = max_u64(qp_mtu_bytes(qp), PACKET_COST_MIN_BYTES);
	bool has_work = sender_has_work(qp);
	/* Probes are free, or a few QPs whose peers are gone would keep the window shut. */
	uint32_t in_flight =
		sender->mode == SENDER_PROBING ? 0 : sender->next_psn - sender->unacknowledged_psn;
	struct turn turn = { .ack_packets = 1 };

	spin_lock(&port->lock);
	window_learn(window, &sender->feedback, cost, now_ns);
	charge(connection, (uint64_t)in_flight * cost);
	connection->patience_ns = window_patience_ns(window, now_ns);
	if (has_work && sender_sends_one(sender)) {
		turn.packets = 1;
	} else if (has_work && window_is_open(window) &&
		   (is_next || list_is_empty(&window->waiting))) {
		turn.packets = window_turn_bytes(window) / cost;
		/* Together, several could shut the window with packets that ask for no ACK. */
		if (window->in_flight_bytes == connection->charged_bytes &&
		    list_is_empty(&window->waiting) && !window_is_lossy(window, now_ns))
			turn.ack_packets = pow2_ceil(window->limit_bytes / 4 / cost + 1);
	} else if (has_work && list_is_empty(&connection->waiting_node)) {
		list_append(&window->waiting, &connection->waiting_node);
		port->waiting_count++;
	}
	spin_unlock(&port->lock);
	sender->feedback = (struct feedback){ 0 };
	return turn;
}

static void answer_or_hold(struct port *port, struct workspace *workspace, struct qp *qp,
			   bool may_hold)
{
	struct connection *connection = qp->connection;
	const struct receiver *receiver = &connection->receiver;
	bool holds = may_hold && connection->is_dialogue && receiver->owes_answer &&
		     receiver->syndrome == SYNDROME_ACK_NO_CREDITS && !receiver->message;

	if (!holds)
		receiver_answer(workspace, qp);
	spin_lock(&port->lock);
	if (!holds) {
		stop_holding(port, connection);
	} else if (list_is_empty(&connection->holding_node)) {
		if (list_is_empty(&port->holding))
			store_relaxed(&port->holding_since_ns, workspace->now_ns);
		list_append(&port->holding, &connection->holding_node);
	}
	spin_unlock(&port->lock);
}

/* Such a program may count on a SEND completing before its reply, and its peer is likely to. */
static bool awaits_events(const struct qp *qp)
{
	return qp->sleeps_on_one_cq || arming_is_armed(&to_cq(qp->ibv.send_cq)->shared->arming);
}

/* Sends what the connection may and must, and sets its timer. */
static fast_path out_of_line void act(struct port *port, struct workspace *workspace, struct qp *qp,
				      bool is_next, bool may_hold)
{
	struct connection *connection = qp->connection;

	requester_run_at_home(qp);
	for (struct turn turn; (turn = take_turn(port, qp, is_next, workspace->now_ns)).packets;
	     is_next = false) {
		/* An ACK behind the reply saves a datagram, but completes the SEND late. */
		if (unlikely(awaits_events(qp)))
			receiver_answer(workspace, qp);
		sender_send(workspace, qp, turn);
		may_hold = false;
		/* The peer need not wait for the bookkeeping. */
		if (connection->sender.position == qp->sq.posted) {
			receiver_answer(workspace, qp);
			workspace_flush(workspace);
		}
	}
	answer_or_hold(port, workspace, qp, may_hold);
	workspace_flush(workspace);

	uint64_t deadline_ns = min_u64(sender_plan(qp, workspace->now_ns),
				       connection->receiver.resume_ns ?: NEVER_NS);

	deadline_ns = min_u64(deadline_ns, session_deadline_ns(qp));
	if (deadline_ns != NEVER_NS)
		port->set_timer(port, connection, deadline_ns);
}

void port_transmit(struct port *port, struct workspace *workspace, struct qp *qp,
		   struct attempt *attempt)
{
	if (transport_is_reliable(qp->transport)) {
		act(port, workspace, qp, false, false);
		attempt->is_under_way = !initiator_is_between_runs(qp);
	} else {
		sender_send_unreliable(workspace, qp, attempt);
		workspace_flush(workspace);
	}
}

static bool is_reliable(const struct qp *qp)
{
	return qp->connection && transport_is_reliable(qp->transport) && connection_is_serving(qp);
}

static void commit(struct workspace *workspace, struct qp *qp)
{
	if (!workspace->stage.bytes)
		return;
	if (workspace->stage.is_response)
		sender_commit(workspace, qp);
	else
		receiver_commit(workspace, qp);
}

/* Ends the driver's work on a QP, and unlocks it. */
static out_of_line void settle(struct port *port, struct workspace *workspace, struct qp *qp,
			       bool is_next, bool may_hold)
{
	commit(workspace, qp);
	if (qp->transport == QPT_XRC_SRQ)
		xrc_announce(port->nic, qp->connection->gate);
	if (is_reliable(qp))
		act(port, workspace, qp, is_next, may_hold);
	workspace_flush(workspace);
	/* A session leaves its target's notices to the engine. */
	if (qp->shared && unlikely(qp->shared->notices) && !transport_is_target(qp->transport))
		qp_attend(qp);
	if (qp->connection && initiator_is_between_runs(qp))
		requester_run(qp);
	spin_unlock(&qp->lock);
}

void port_settle(struct port *port, struct workspace *workspace)
{
	if (port->current)
		settle(port, workspace, port->current, false, true);
	port->current = NULL;
}

void port_select(struct port *port, struct workspace *workspace, struct qp *qp,
		 const struct packet *packet)
{
	if (qp != port->current) {
		port_settle(port, workspace);
		spin_lock(&qp->lock);
		port->current = qp;
	}
	if (!workspace_stage_continues(workspace, packet))
		commit(workspace, qp);
}

static bool is_on_route(const struct route *route, const struct envelope *envelope)
{
	return ip_equal(&envelope->source, &route->envelope.destination) &&
	       ip_equal(&envelope->destination, &route->envelope.source) &&
	       envelope->destination_port == route->envelope.source_port;
}

static enum drop_reason dispatch(struct port *port, struct workspace *workspace, struct qp *qp,
				 const struct envelope *envelope, const struct packet *packet)
{
	if (unlikely(packet->traits & (HAS_XRCETH | HAS_DC_CONNECT)))
		return sessions_receive(port, workspace, qp, envelope, packet);
	if (!qp)
		return DROP_UNKNOWN_QP;
	if (transport_is_target(qp->transport))
		return DROP_WRONG_TRANSPORT;
	port_select(port, workspace, qp, packet);
	if (!qp->shared || !qp->shared->is_serving)
		return DROP_WRONG_STATE;
	if ((packet->opcode & PACKET_TRANSPORT_MASK) != packet_transport_of(qp))
		return DROP_WRONG_TRANSPORT;
	if (qp->transport == IBV_QPT_UD)
		return receiver_on_datagram(workspace, qp, envelope, packet);
	/* One that has no connection is on the local carrier. */
	if (!qp->connection || !is_on_route(&qp->connection->route, envelope))
		return DROP_WRONG_ADDRESS;
	if (qp->connection->is_initiator)
		return packet->traits & IS_RESPONSE ? initiator_on_response(workspace, qp, packet)
						    : DROP_WRONG_TRANSPORT;
	if (packet->traits & IS_RESPONSE)
		return sender_on_response(workspace, qp, packet);
	return receiver_on_request(workspace, qp, packet);
}

/* A session's packet selects another QP than the one that it names, if it names any. */
static bool may_have_siding(const struct port *port, const struct qp *qp)
{
	return qp && qp == port->current && qp->connection && qp->connection->tenancy;
}

static rarely_called void discard(struct port *port, struct workspace *workspace, struct qp *qp,
				  enum drop_reason reason, const struct envelope *envelope,
				  uint32_t qpn, const struct packet *packet)
{
	if (reason == DROP_NO_RECEIVE && may_have_siding(port, qp))
		siding_forget_requests(port->siding, qp, workspace->now_ns);
	workspace->ops->count_drop(workspace, reason, envelope, qpn, packet);
}

/* False if no packet was waiting for the one that has just been taken. */
static rarely_called bool receive_from_siding(struct port *port, struct workspace *workspace,
					      struct qp *qp, const struct envelope *envelope)
{
	const struct packet *packet = siding_take(port->siding, qp, workspace->now_ns);
	enum drop_reason reason = DROP_NONE;

	if (!packet)
		return false;
	/*
	 * One beyond a further gap shows that gap, as it would have if it had come now. Or it is a
	 * response that acknowledges what lies between.
	 */
	while (packet && !(reason = dispatch(port, workspace, qp, envelope, packet)))
		packet = siding_take(port->siding, qp, workspace->now_ns)
				 ?: siding_peek(port->siding, qp);
	/* It was counted as out of order when it came. */
	if (reason && reason != DROP_OUT_OF_ORDER)
		discard(port, workspace, qp, reason, envelope, qp->ibv.qp_num, packet);
	return true;
}

fast_path out_of_line bool port_receive(struct port *port, struct workspace *workspace,
					const struct envelope *envelope, uint32_t qpn,
					const struct packet *packet)
{
	struct table_cell *cell = table_cell(&port->nic->qps, qpn);
	struct qp *qp = cell ? cell->object : NULL;
	enum drop_reason reason = dispatch(port, workspace, qp, envelope, packet);

	if (likely(!reason))
		return likely(!may_have_siding(port, qp)) ||
		       !receive_from_siding(port, workspace, qp, envelope);
	if (reason == DROP_OUT_OF_ORDER && qp && qp->transport == IBV_QPT_RC)
		siding_keep(port->siding, qp, packet, workspace->now_ns);
	discard(port, workspace, qp, reason, envelope, qpn, packet);
	return false;
}

out_of_line uint32_t port_receive_stretch(struct port *port, struct workspace *workspace,
					  const struct packet *model, struct stretch stretch)
{
	if (!workspace->stage.bytes || !stretch_can_follow(model) ||
	    stretch.packet_bytes != packet_length(model))
		return 0;
	return model->traits & IS_RESPONSE ? sender_on_stretch(workspace, port->current, stretch)
					   : receiver_on_stretch(workspace, port->current, stretch);
}

void port_on_deadline(struct port *port, struct workspace *workspace, struct qp *qp)
{
	port_settle(port, workspace);
	spin_lock(&qp->lock);
	if (is_reliable(qp)) {
		uint64_t resume_ns = qp->connection->receiver.resume_ns;

		if (resume_ns && workspace->now_ns >= resume_ns)
			fetches_serve(workspace, qp);
		if (transport_is_target(qp->transport))
			session_on_deadline(workspace, qp);
		else
			initiator_on_deadline(qp, workspace->now_ns);
	}
	settle(port, workspace, qp, false, true);
}

out_of_line void port_release_acks(struct port *port, struct workspace *workspace)
{
	port_settle(port, workspace);
	while (load_relaxed(&port->holding_since_ns)) {
		struct qp *qp = NULL;

		spin_lock(&port->lock);
		if (!list_is_empty(&port->holding)) {
			struct connection *first =
				container_of(port->holding.next, struct connection, holding_node);

			qp = first->qp;
			stop_holding(port, first);
		}
		spin_unlock(&port->lock);
		if (qp) {
			spin_lock(&qp->lock);
			settle(port, workspace, qp, false, false);
		}
	}
}

static struct qp *next_in_turn(struct port *port, struct window *window)
{
	struct qp *qp = NULL;

	spin_lock(&port->lock);
	if (window_is_open(window) && !list_is_empty(&window->waiting)) {
		struct connection *first =
			container_of(window->waiting.next, struct connection, waiting_node);

		qp = first->qp;
		stop_waiting(port, first);
	}
	spin_unlock(&port->lock);
	return qp;
}

void port_finish(struct port *port, struct workspace *workspace)
{
	port_settle(port, workspace);
	for (size_t i = 0; i < PORT_WINDOWS && load_relaxed(&port->waiting_count); i++) {
		for (struct qp *qp; (qp = next_in_turn(port, &port->windows[i]));) {
			spin_lock(&qp->lock);
			settle(port, workspace, qp, true, true);
		}
	}
}
