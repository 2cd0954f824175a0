/*
 * The wire carrier: RoCEv2 over UDP sockets. The thread that posts also sends. Packets are received
 * by a thread that polls an empty CQ, and while none does, by the engine.
 *
 * It has no socket, buffer or cost until a QP needs it.
 */
#pragma once

#include <poll.h>

#include "carrier/udp.h"
#include "transport/port.h"

/* The network's and the private port, on each address. */
#define WIRE_SOCKETS_MAX (2 * GID_TABLE_LEN)

struct adapter;
struct tap;
struct worker;

struct wire {
	struct port port;

	pthread_mutex_t sockets_lock; /* For adding one. None goes until the device does. */
	bool has_datagrams; /* There has been a UD QP, and only those show IP headers. */
	_Atomic uint32_t socket_count;
	struct tap *tap; /* See tap.h. */
	struct udp_socket sockets[WIRE_SOCKETS_MAX];
	_Atomic int logged_errno;

	/* Held by the port's driver, and guards what follows. It comes before the lock of a QP. */
	struct spinlock driver_lock;
	_Atomic uint32_t seizers; /* Threads that wait for it, and that pollers give way to. */
	struct bench *bench;
	uint8_t *buffers;
	bool is_streaming; /* The last look at a socket found something. */
	_Atomic uint64_t moved_bytes; /* Received, or sent by the driver. */
	uint32_t busiest; /* The socket that had packets last. */
	struct timer timer;
	struct timer check_timer; /* Wakes the engine when a stream is no longer polled. */
	uint64_t streamed_bytes; /* What had moved when that was last looked at, and the time. */
	uint64_t streamed_ns;

	/* For a QP that leaves. It is made, under sockets_lock, with the first connection. */
	struct spinlock parting_lock;
	struct bench *parting_bench;
	_Atomic(struct testament *) testaments;

	uint32_t polls_seen; /* By the engine. */
	uint64_t lingers_until_ns; /* Zero when it does not. */
	uint64_t polls_seen_ns;
	_Atomic uint64_t polled_since_ns;
	_Atomic uint32_t polls;
	_Atomic uint32_t polls_at_rest; /* When the program last showed that it may sleep. */
	_Atomic uint32_t distrust;
	_Atomic bool is_polled; /* The engine leaves the sockets to the program. */
};

/* In wire.c: sockets, connections and sending. */

void wire_init(struct adapter *adapter);

/* With --network, has the agent open port 4791 on the device's addresses. Needs nic->lock. */
int wire_listen(struct adapter *adapter);

/* Once no QP can send. */
void wire_close_sockets(struct adapter *adapter);
void wire_destroy(struct adapter *adapter);

/* NULL if the process has not needed that one yet. */
const struct udp_socket *wire_find_socket(struct wire *wire, const struct in6_addr *address,
					  bool is_private);

/* Whether traffic with that QP of this host must travel as packets. */
bool wire_is_needed(struct adapter *adapter, uint32_t qpn);

/* The nic's operations of the same names. */
int wire_connect(struct qp *qp, const struct ibv_qp_attr *attr, const struct path *path);
void wire_disconnect(struct qp *qp, bool for_good);
void wire_transmit(struct qp *qp, struct attempt *attempt);

/* Its find_socket() and equip_session(). */
const void *wire_socket_for(struct nic *nic, const struct envelope *envelope);
void wire_equip(struct qp *qp, struct connection *connection);

/* As wire_transmit(), for an initiator none of whose requests has begun. */
void wire_begin_run(struct qp *qp, const struct path *path, struct attempt *attempt);

/* Sends the oldest request of a UD QP to @qpn: MULTICAST_QPN for the group on the network. */
void wire_send_datagram(struct worker *worker, struct qp *qp, uint32_t qpn,
			struct attempt *attempt);

/* In wire_receive.c. */

void wire_expire_connection(struct timer *timer);
void wire_expire(struct timer *timer);

/* The nic's operations of the same names. */
bool wire_poll(struct nic *nic);
void wire_catch_up(struct nic *nic);
void wire_rest(struct nic *nic);
void wire_await_receiver(struct nic *nic);
bool wire_drain_sessions(struct qp *target);
void wire_end_sessions(struct qp *target);

/*
 * For a thread that a completion has woken. Its reply must not pass the ACK of the message. With RC
 * the QP's lock sees to that, but DC and XRC reply through another QP.
 */
void wire_await_sessions(struct nic *nic);

/* For the engine: lists the sockets that it must watch, and says how long it may sleep. */
unsigned int wire_watch(struct adapter *adapter, struct pollfd sockets[WIRE_SOCKETS_MAX],
			uint64_t *sleep_ns);

/* For the engine, each time that it wakes, without nic->lock. */
void wire_serve(struct adapter *adapter, const struct pollfd *sockets, unsigned int count,
		bool has_bypassed);
