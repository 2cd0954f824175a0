/*
 * Who receives packets. Waking the engine for each would cost more than the packet does, so a
 * program that keeps polling takes the sockets over. The engine then only checks now and again that
 * it still does, and takes them back at once when the program arms a CQ.
 *
 * A program that polls and then spins on its memory leaves a WRITE waiting for that check. Each
 * time that packets have waited so, it must poll for longer before it gets the sockets again. After
 * a long spell of polling one such wait is forgiven: it may only have been without a processor.
 */
#include <sched.h>
#include <stdlib.h>

#include "base/fd.h"
#include "carrier/adapter.h"
#include "carrier/bench.h"
#include "carrier/bypass.h"
#include "carrier/injection.h"
#include "carrier/tap.h"

#define POLLS_TO_TAKE_OVER 32
#define DISTRUST_MAX 12 /* Doublings of that. */
#define FORGIVEN_SPELL_NS (10 * NS_PER_MS)
#define POLLS_PER_YIELD 32
#define POLL_CHECK_NS (400 * NS_PER_US)
#define ACK_HOLD_NS (100 * NS_PER_US)

/* Even from empty polls: the program may be waiting for the ACK that follows that message. */
#define ACK_HOLD_MIN_NS (10 * NS_PER_US)

/* See put_off_check(). The time is still less than a peer waits for an ACK. */
#define STREAM_CHECK_NS (2 * NS_PER_MS)
#define STREAM_SLACK_NS (STREAM_CHECK_NS * 3 / 4)
#define STREAM_MIN_BYTES (256 << 10)

/* See linger(). After each turn the engine sees to its other sources. */
#define BULK_MIN_BYTES 16384
#define LINGER_MIN_NS (200 * NS_PER_US)
#define LINGER_MAX_NS (8 * NS_PER_MS)
#define LINGER_BYTES_PER_NS 2
#define LINGER_TURN_NS (500 * NS_PER_US)

/* How long the engine leaves packets to a poller. Much less slows a ping-pong of WRITEs. */
#define GIVE_WAY_NS NS_PER_MS

/* See receive_stream(). */
#define STREAM_LOOKS 4

/* A poll tries the busiest socket, and one in this many polls another too. */
#define OTHER_SOCKET_PERIOD 4

/* The engine then looks at its other sources, and lets other threads drive. */
#define BYPASS_BATCH 64

/* Enough to empty a socket, unless its senders keep it full. */
#define CATCH_UP_LOOKS 64

/* A poller holds it nearly all the time. On one processor, a waiter would lose again and again. */
static void seize_driver_lock(struct wire *wire)
{
	wire->seizers++;
	spin_lock(&wire->driver_lock);
	wire->seizers--;
}

static bool try_driver_lock(struct wire *wire)
{
	return !load_relaxed(&wire->seizers) && spin_trylock(&wire->driver_lock);
}

/* Needs driver_lock. NULL for lack of memory. */
static struct workspace *begin_driving(struct adapter *adapter)
{
	struct wire *wire = &adapter->wire;

	if (unlikely(!wire->bench)) {
		wire->buffers = wire->buffers ?: malloc((size_t)UDP_BATCH * UDP_TRAIN_BYTES);
		wire->port.siding = wire->port.siding ?: calloc(1, sizeof(struct siding));
		wire->bench = wire->buffers && wire->port.siding ? bench_create(adapter) : NULL;
	}
	return wire->bench ? bench_begin(wire->bench) : NULL;
}

static void end_driving(struct adapter *adapter, struct workspace *workspace)
{
	struct wire *wire = &adapter->wire;

	if (workspace) {
		port_finish(&wire->port, workspace);
		store_relaxed(&wire->moved_bytes, workspace->moved_bytes);
	}

	uint64_t held_ns = load_relaxed(&wire->port.holding_since_ns);

	/* While the program polls, the engine's checks serve as this timer, and cost no system
	 * call. */
	if (held_ns && !wire->is_polled)
		timer_expire_by(&adapter->nic.timers, &wire->timer, held_ns + ACK_HOLD_NS);
	spin_unlock(&wire->driver_lock);
}

/* Any user can send to the private port, but only this fabric can send from it. */
static bool is_known_sender(struct wire *wire, const struct envelope *envelope)
{
	return envelope->destination_port == ROCE_PORT ||
	       (envelope->source_port == envelope->destination_port &&
		wire_find_socket(wire, &envelope->source, true));
}

/* As port_receive(). */
static bool deliver(struct adapter *adapter, struct workspace *workspace,
		    const struct envelope *envelope, uint32_t qpn, const struct packet *packet)
{
	enum drop_reason cut = injection_bars(&adapter->membership, envelope);

	if (likely(!cut))
		return port_receive(&adapter->wire.port, workspace, envelope, qpn, packet);
	loss_of_packet(adapter, cut, envelope, qpn, NULL);
	return false;
}

/* Returns what port_receive() does, if it gets that far. Then @packet is filled. */
static bool receive_packet(struct adapter *adapter, struct workspace *workspace,
			   const struct envelope *envelope, const uint8_t *bytes, size_t length,
			   struct packet *packet)
{
	enum drop_reason reason = packet_open(envelope, bytes, length, packet);

	if (unlikely(reason)) {
		tap_receive(adapter->wire.tap, envelope, bytes, length);
		loss_of_packet(adapter, reason, envelope, 0, NULL);
		return false;
	}

	uint32_t qpn = packet_receiver(packet);

	if (likely(nic_leases(&adapter->nic, qpn) && is_known_sender(&adapter->wire, envelope))) {
		tap_receive(adapter->wire.tap, envelope, bytes, length);
		return deliver(adapter, workspace, envelope, qpn, packet);
	}
	/* The agent knows the other senders, and whose a stray packet in our train is. */
	if (!bypass_send(adapter->membership.bypass, envelope, qpn, bytes, length))
		loss_of_packet(adapter, DROP_BUSY, envelope, 0, NULL);
	return false;
}

static fast_path out_of_line void receive_train(struct adapter *adapter,
						struct workspace *workspace,
						struct envelope *envelope,
						const struct train *train)
{
	uint32_t offset = 0;

	do {
		uint8_t *bytes = train->bytes + offset;
		uint32_t left = train->length - offset;
		uint32_t length = min_u64(train->segment_bytes, left);
		uint32_t count = 1;
		struct packet packet;

		/* A tap must see each packet. */
		if (receive_packet(adapter, workspace, envelope, bytes, length, &packet) &&
		    left >= 2 * length && !adapter->wire.tap)
			count += port_receive_stretch(
				&adapter->wire.port, workspace, &packet,
				(struct stretch){ envelope, envelope->likely_ip_id, bytes, length,
						  left / length - 1 });
		offset += count * length;
		envelope->likely_ip_id += count;
	} while (offset < train->length);
	workspace->moved_bytes += train->length;
}

/* Returns how many trains came. */
static unsigned int receive_from(struct adapter *adapter, struct workspace *workspace,
				 uint32_t index)
{
	struct wire *wire = &adapter->wire;
	struct udp_arrival arrivals[UDP_BATCH];
	/* Asking for more than one costs a second look, which would delay a lone packet. */
	unsigned int count = udp_receive(&wire->sockets[index], wire->buffers, arrivals,
					 wire->is_streaming ? UDP_BATCH : 1);

	for (unsigned int i = 0; i < count; i++)
		receive_train(adapter, workspace, &arrivals[i].envelope, &arrivals[i].train);
	wire->is_streaming = count;
	if (count)
		wire->busiest = index;
	return count;
}

static void receive_bypassed(struct adapter *adapter, struct workspace *workspace)
{
	struct bypass_message message;
	struct packet packet;
	long length;

	for (int i = 0; i < BYPASS_BATCH &&
			(length = bypass_receive(adapter->membership.bypass, &message)) >= 0;
	     i++) {
		tap_receive(adapter->wire.tap, &message.envelope, message.bytes, length);
		if (workspace && !packet_parse(message.bytes, length, &packet))
			deliver(adapter, workspace, &message.envelope, message.qpn & QPN_MASK,
				&packet);
	}
}

/* Each check takes a processor from a stream, so the engine sleeps for as long as one is polled. */
static out_of_line void put_off_check(struct adapter *adapter, const struct workspace *workspace)
{
	struct wire *wire = &adapter->wire;

	if (wire->is_polled && workspace->now_ns - wire->streamed_ns < STREAM_CHECK_NS)
		timer_expire_near(&adapter->nic.timers, &wire->check_timer,
				  workspace->now_ns + STREAM_CHECK_NS, STREAM_SLACK_NS);
	wire->streamed_bytes = workspace->moved_bytes;
	wire->streamed_ns = workspace->now_ns;
}

fast_path bool wire_poll(struct nic *nic)
{
	struct adapter *adapter = to_adapter(nic);
	struct wire *wire = &adapter->wire;

	if (likely(!load_relaxed(&wire->socket_count)))
		return false;

	uint32_t polls = load_relaxed(&wire->polls) + 1;

	store_relaxed(&wire->polls, polls);
	if (!wire->is_polled &&
	    polls - wire->polls_at_rest >= POLLS_TO_TAKE_OVER * (1U << wire->distrust)) {
		store_relaxed(&wire->polled_since_ns, clock_now_ns());
		wire->is_polled = true;
		eventfd_signal(nic->self->doorbell, 1);
	}
	if (!try_driver_lock(wire)) {
		/* The other thread may be the engine, waiting for this very processor. */
		if (polls % POLLS_PER_YIELD == 0)
			sched_yield();
		return false;
	}

	struct workspace *workspace = begin_driving(adapter);
	uint32_t count = wire->socket_count;
	bool any = false;

	if (workspace && count) {
		uint32_t other = polls / OTHER_SOCKET_PERIOD % count;
		uint64_t held_ns = load_relaxed(&wire->port.holding_since_ns);

		if (held_ns && workspace->now_ns >= held_ns + ACK_HOLD_MIN_NS)
			port_release_acks(&wire->port, workspace);
		any = receive_from(adapter, workspace, wire->busiest);
		if (polls % OTHER_SOCKET_PERIOD == 0 && other != wire->busiest)
			any |= receive_from(adapter, workspace, other) > 0;
		if (unlikely(workspace->moved_bytes - wire->streamed_bytes >= STREAM_MIN_BYTES))
			put_off_check(adapter, workspace);
	}
	end_driving(adapter, workspace);
	return any;
}

void wire_catch_up(struct nic *nic)
{
	struct adapter *adapter = to_adapter(nic);
	struct wire *wire = &adapter->wire;

	seize_driver_lock(wire);

	struct workspace *workspace = begin_driving(adapter);

	for (uint32_t i = 0; workspace && i < wire->socket_count; i++) {
		for (int look = 0; look < CATCH_UP_LOOKS && receive_from(adapter, workspace, i);
		     look++)
			continue;
	}
	receive_bypassed(adapter, workspace);
	end_driving(adapter, workspace);
}

void wire_rest(struct nic *nic)
{
	struct wire *wire = &to_adapter(nic)->wire;

	if (likely(!load_relaxed(&wire->socket_count)))
		return;
	store_relaxed(&wire->polls_at_rest, load_relaxed(&wire->polls));
	if (wire->is_polled && atomic_exchange(&wire->is_polled, false))
		eventfd_signal(nic->self->doorbell, 1);
}

void wire_await_receiver(struct nic *nic)
{
	seize_driver_lock(&to_adapter(nic)->wire);
	spin_unlock(&to_adapter(nic)->wire.driver_lock);
}

void wire_await_sessions(struct nic *nic)
{
	if (unlikely(load_relaxed(&to_adapter(nic)->wire.port.sessions.count)))
		wire_await_receiver(nic);
}

/* There is no session until something has driven. */
bool wire_drain_sessions(struct qp *target)
{
	struct adapter *adapter = to_adapter(target->nic);

	seize_driver_lock(&adapter->wire);

	struct workspace *workspace = adapter->wire.bench ? begin_driving(adapter) : NULL;
	bool is_drained = !workspace || sessions_drain(&adapter->wire.port, workspace, target);

	end_driving(adapter, workspace);
	return is_drained;
}

void wire_end_sessions(struct qp *target)
{
	struct adapter *adapter = to_adapter(target->nic);

	seize_driver_lock(&adapter->wire);

	struct workspace *workspace = adapter->wire.bench ? begin_driving(adapter) : NULL;

	sessions_end(&adapter->wire.port, workspace, target);
	end_driving(adapter, workspace);
}

unsigned int wire_watch(struct adapter *adapter, struct pollfd sockets[WIRE_SOCKETS_MAX],
			uint64_t *sleep_ns)
{
	struct wire *wire = &adapter->wire;
	bool is_polled = wire->is_polled && wire->socket_count;
	uint32_t count = is_polled ? 0 : wire->socket_count;

	if (is_polled)
		*sleep_ns = wire->check_timer.deadline_ns ? NEVER_NS : POLL_CHECK_NS;
	else
		*sleep_ns = wire->lingers_until_ns && count ? 0 : NEVER_NS;
	for (uint32_t i = 0; i < count; i++)
		sockets[i] = (struct pollfd){ wire->sockets[i].fd, POLLIN, 0 };
	return count;
}

/* Says whether the program has stopped polling, so that the engine has taken the sockets back. */
static bool take_back(struct wire *wire, uint64_t now_ns)
{
	uint32_t polls = load_relaxed(&wire->polls);

	if (polls != wire->polls_seen) {
		wire->polls_seen = polls;
		wire->polls_seen_ns = now_ns;
	}
	if (now_ns - wire->polls_seen_ns < POLL_CHECK_NS)
		return false;
	wire->polls_at_rest = polls;
	return atomic_exchange(&wire->is_polled, false);
}

static void judge_poller(struct wire *wire, bool packets_waited)
{
	bool is_forgiven = wire->polls_seen_ns >= wire->polled_since_ns + FORGIVEN_SPELL_NS;

	wire->distrust = packets_waited && !is_forgiven ? min_u64(wire->distrust + 2, DISTRUST_MAX)
							: wire->distrust / 2;
}

/*
 * The last packet of a READ's response can share a train with the first of the next. So while
 * requests queue up, it waits in the outbox for a look at the socket.
 */
static bool receive_stream(struct adapter *adapter, struct workspace *workspace)
{
	unsigned int count = receive_from(adapter, workspace, adapter->wire.busiest);
	bool any = count;

	for (int look = 1; look < STREAM_LOOKS && count > 1 && workspace->train_count; look++)
		count = receive_from(adapter, workspace, adapter->wire.busiest);
	return any;
}

/* A quick stream saves up time with its bytes, so that a hitch in it does not end the lingering. */
static void prolong_linger(struct wire *wire, uint64_t now_ns, uint64_t bytes)
{
	uint64_t until_ns = wire->lingers_until_ns + bytes / LINGER_BYTES_PER_NS;

	wire->lingers_until_ns =
		min_u64(max_u64(until_ns, now_ns + LINGER_MIN_NS), now_ns + LINGER_MAX_NS);
}

/*
 * In a stream the next train is near. Waking this thread for it would slow the sender by a third,
 * and if that is on this machine, the kernel would often put both on one processor.
 */
static void linger(struct adapter *adapter)
{
	struct wire *wire = &adapter->wire;
	uint64_t pause_ns = clock_now_ns() + LINGER_TURN_NS;

	while (wire->lingers_until_ns && !wire->is_polled && try_driver_lock(wire)) {
		struct workspace *workspace = begin_driving(adapter);
		uint64_t moved_before = load_relaxed(&wire->moved_bytes);
		bool any = workspace && wire->socket_count && receive_stream(adapter, workspace);

		end_driving(adapter, workspace);
		if (!any)
			sched_yield();

		uint64_t now_ns = clock_now_ns();
		uint64_t moved = load_relaxed(&wire->moved_bytes) - moved_before;

		if (moved)
			prolong_linger(wire, now_ns, moved);
		if (now_ns >= wire->lingers_until_ns)
			break;
		if (now_ns >= pause_ns)
			return;
	}
	wire->lingers_until_ns = 0;
}

void wire_serve(struct adapter *adapter, const struct pollfd *sockets, unsigned int count,
		bool has_bypassed)
{
	struct wire *wire = &adapter->wire;

	if (!wire->socket_count && !has_bypassed)
		return;

	uint64_t moved_before = load_relaxed(&wire->moved_bytes);
	uint64_t held_ns = wire->port.holding_since_ns;
	uint64_t now_ns = clock_now_ns();
	bool ack_is_due = held_ns && now_ns >= held_ns + ACK_HOLD_NS;
	bool is_taken_back = take_back(wire, now_ns);
	bool is_bulk = false;

	if (wire->is_polled && !count && !has_bypassed && !ack_is_due)
		return;
	/* What woke the engine is as well received by a poller, but its timers must not wait. */
	if (!count || !spin_lock_until(&wire->driver_lock, now_ns + GIVE_WAY_NS))
		seize_driver_lock(wire);

	struct workspace *workspace = begin_driving(adapter);

	if (workspace && ack_is_due)
		port_release_acks(&wire->port, workspace);
	if (workspace && is_taken_back && wire->socket_count)
		judge_poller(wire, receive_from(adapter, workspace, wire->busiest));
	for (unsigned int i = 0; workspace && i < count; i++) {
		if (sockets[i].revents)
			is_bulk |= receive_from(adapter, workspace, i) == UDP_BATCH;
	}
	if (has_bypassed)
		receive_bypassed(adapter, workspace);
	end_driving(adapter, workspace);
	if (is_bulk || (count && load_relaxed(&wire->moved_bytes) - moved_before >= BULK_MIN_BYTES))
		prolong_linger(wire, clock_now_ns(), 0);
	if (wire->lingers_until_ns)
		linger(adapter);
}

/* An initiator changes its route with each target. */
static const struct udp_socket *socket_of(struct connection *connection)
{
	spin_lock(&connection->qp->lock);

	const struct udp_socket *socket = connection->route.socket;

	spin_unlock(&connection->qp->lock);
	return socket;
}

void wire_expire_connection(struct timer *timer)
{
	struct connection *connection = container_of(timer, struct connection, timer);
	struct adapter *adapter = to_adapter(connection->qp->nic);
	struct wire *wire = &adapter->wire;

	seize_driver_lock(wire);

	struct workspace *workspace = begin_driving(adapter);

	if (workspace && wire->socket_count) {
		/* The answer may have come while this process had no processor. */
		receive_from(adapter, workspace, socket_of(connection) - wire->sockets);
		port_on_deadline(&wire->port, workspace, connection->qp);
	} else if (!workspace) {
		timer_expire_by(&adapter->nic.timers, timer, clock_now_ns() + NS_PER_MS);
	}
	end_driving(adapter, workspace);
}

void wire_expire(struct timer *timer)
{
	struct adapter *adapter = container_of(timer, struct adapter, wire.timer);

	seize_driver_lock(&adapter->wire);

	struct workspace *workspace = begin_driving(adapter);

	if (workspace)
		port_release_acks(&adapter->wire.port, workspace);
	end_driving(adapter, workspace);
}
