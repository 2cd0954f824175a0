#include "agent/wire.h"

#include <errno.h>
#include <linux/filter.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "agent/captures.h"
#include "agent/manager.h"
#include "agent/xrc.h"
#include "base/fd.h"
#include "base/ip.h"
#include "carrier/bypass.h"
#include "carrier/udp.h"
#include "transport/testament.h"

#define BTH_QPN_WORD 4
#define XRCETH_WORD BTH_BYTES
#define BYPASS_BUFFER_BYTES (4 << 20)

/* Stays within the kernel's limit on a socket's options. Further blocks go through the agent. */
#define STEERED_BLOCKS_MAX 512

/* Time for the connection manager to say goodbye for the last process that used the network. */
#define NETWORK_LINGER_NS (2 * NS_PER_S)

/* A seat is never closed, since that would renumber the group. The next process takes it over. */
struct seat {
	int fd;
	uint32_t process;
};

struct endpoint {
	struct list node;
	struct source source;
	struct udp_socket socket;
	bool is_private;
	struct seat *seats;
	uint32_t seat_count;
};

static struct member *owner_of(struct fabric *fabric, uint32_t qpn)
{
	return fabric_member(fabric, directory_owner(fabric->directory, qpn));
}

static enum drop_reason pass_on(struct fabric *fabric, const struct envelope *envelope,
				uint32_t qpn, const uint8_t *bytes, size_t length)
{
	const struct member *owner = owner_of(fabric, qpn);

	if (!owner || (envelope->destination_port == ROCE_PORT && !(owner->flags & MEMBER_NETWORK)))
		return DROP_UNKNOWN_QP;
	return bypass_send(owner->bypass.fd, envelope, qpn, bytes, length) ? DROP_NONE : DROP_BUSY;
}

static struct endpoint *endpoint_find(struct fabric *fabric, const struct in6_addr *address,
				      bool is_private)
{
	list_for_each(struct endpoint, endpoint, &fabric->endpoints, node) {
		if (endpoint->is_private == is_private &&
		    ip_equal(&endpoint->socket.address, address))
			return endpoint;
	}
	return NULL;
}

static enum drop_reason fan_out(struct fabric *fabric, const struct envelope *envelope,
				const uint8_t *bytes, size_t length)
{
	uint32_t qpns[MAX_MCAST_QPS];
	unsigned int count = directory_list_group(fabric->directory, &envelope->destination, qpns);

	/* One of our own processes sent it, and has given the QPs here their copies. */
	if (endpoint_find(fabric, &envelope->source, false))
		return DROP_NONE;
	for (unsigned int i = 0; i < count; i++)
		fabric_count_drop(fabric, pass_on(fabric, envelope, qpns[i], bytes, length),
				  &envelope->source, qpns[i]);
	return count ? DROP_NONE : DROP_UNKNOWN_QP;
}

/* Any user can send to the private port, but only this fabric can send from it. */
static bool is_intruder(struct fabric *fabric, const struct envelope *envelope)
{
	return envelope->destination_port && envelope->destination_port == fabric->private_port &&
	       (envelope->source_port != fabric->private_port ||
		!endpoint_find(fabric, &envelope->source, true));
}

static enum drop_reason route(struct fabric *fabric, const struct envelope *envelope,
			      const struct packet *packet, uint32_t qpn, const uint8_t *bytes,
			      size_t length)
{
	if (is_intruder(fabric, envelope))
		return DROP_WRONG_ADDRESS;
	if (packet->traits & HAS_XRCETH)
		return owner_of(fabric, qpn) ? pass_on(fabric, envelope, qpn, bytes, length)
					     : xrc_receive_stray(fabric, envelope, packet);
	if (qpn == CM_QPN)
		return manager_receive(fabric, envelope, packet);
	if (qpn == MULTICAST_QPN)
		return fan_out(fabric, envelope, bytes, length);
	return pass_on(fabric, envelope, qpn, bytes, length);
}

static void receive_from_socket(struct fabric *fabric, struct source *source)
{
	static uint8_t buffers[UDP_BATCH * UDP_TRAIN_BYTES];
	struct endpoint *endpoint = container_of(source, struct endpoint, source);
	struct udp_arrival arrivals[UDP_BATCH];
	unsigned int count = udp_receive(&endpoint->socket, buffers, arrivals, UDP_BATCH);

	for (unsigned int i = 0; i < count; i++) {
		const struct envelope *envelope = &arrivals[i].envelope;
		const struct train *train = &arrivals[i].train;
		struct packet packet;
		enum drop_reason reason =
			packet_open(envelope, train->bytes, train->length, &packet);
		uint32_t qpn = reason ? 0 : packet_receiver(&packet);

		if (!reason &&
		    ip_is_multicast(&envelope->destination) != (packet.qpn == MULTICAST_QPN))
			reason = DROP_WRONG_ADDRESS;
		if (!reason)
			reason = route(fabric, envelope, &packet, qpn, train->bytes, train->length);
		fabric_count_drop(fabric, reason, &envelope->source, qpn);
	}
}

static void receive_from_bypass(struct fabric *fabric, struct source *source)
{
	struct bypass_message message;
	struct packet packet;
	long length = bypass_receive(source->fd, &message);

	if (length == -EPIPE)
		fabric_unwatch(fabric, source);
	if (length < 0)
		return;

	enum drop_reason reason = packet_parse(message.bytes, length, &packet);

	if (!reason)
		reason = route(fabric, &message.envelope, &packet, message.qpn, message.bytes,
			       length);
	fabric_count_drop(fabric, reason, &message.envelope.source, message.qpn);
}

int wire_open_bypass(struct fabric *fabric, struct member *member)
{
	int bytes = BYPASS_BUFFER_BYTES;
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
		return -errno;
	for (int i = 0; i < 2; i++) {
		setsockopt(ends[i], SOL_SOCKET, SO_SNDBUF, &bytes, sizeof(bytes));
		ends[i] = fd_adopt(ends[i]);
	}
	member->bypass = (struct source){ ends[0], receive_from_bypass };

	int error = ends[0] < 0 ? ends[0] : fabric_watch(fabric, &member->bypass);

	if (error)
		fd_close(ends[1]);
	return error ? error : ends[1];
}

static void endpoint_free(struct fabric *fabric, struct endpoint *endpoint)
{
	for (uint32_t i = 0; i < endpoint->seat_count; i++)
		fd_close(endpoint->seats[i].fd);
	fabric_close(fabric, &endpoint->source);
	list_remove(&endpoint->node);
	free(endpoint->seats);
	free(endpoint);
}

static int interface_of(struct fabric *fabric, const struct in6_addr *address)
{
	struct gid_table gids;
	int error = settings_read_gids(&fabric->settings, &gids);
	int index = error ? error : gid_table_find(&gids, address);

	return error ? error : (int)gids.entries[index < 0 ? 0 : index].ifindex;
}

static int endpoint_open(struct fabric *fabric, const struct in6_addr *address, bool is_private)
{
	int ifindex = interface_of(fabric, address);
	struct udp_socket socket = {
		.address = *address,
		.port = is_private ? fabric->private_port : ROCE_PORT,
		.ifindex = ifindex,
	};
	int error = ifindex < 0 ? ifindex : udp_open(&socket, is_private ? UDP_LOOPBACK_ONLY : 0);

	if (error)
		return error;

	struct endpoint *endpoint = malloc(sizeof(*endpoint));

	if (!endpoint) {
		fd_close(socket.fd);
		return -ENOMEM;
	}
	*endpoint = (struct endpoint){
		.source = { socket.fd, receive_from_socket },
		.socket = socket,
		.is_private = is_private,
	};
	list_append(&fabric->endpoints, &endpoint->node);
	error = fabric_watch(fabric, &endpoint->source);
	if (error)
		endpoint_free(fabric, endpoint);
	else if (is_private)
		fabric->private_port = socket.port;
	return error;
}

static struct seat *seat_of(const struct endpoint *endpoint, uint32_t process)
{
	for (uint32_t i = 0; i < endpoint->seat_count; i++) {
		if (endpoint->seats[i].process == process)
			return &endpoint->seats[i];
	}
	return NULL;
}

/*
 * The program sees the UDP payload, and returns an index: 0 for the agent, then the seats. A packet
 * for an XRC receive QP goes by the number of its SRQ.
 */
static int steer(const struct fabric *fabric, const struct endpoint *endpoint)
{
	struct sock_filter code[2 * STEERED_BLOCKS_MAX + 8] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, BTH_QPN_WORD),
		BPF_STMT(BPF_ALU | BPF_AND | BPF_K, QPN_MASK & ~(MAX_XRC_RECV_QPS - 1)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, XRC_FIRST_QPN, 0, 2),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, XRCETH_WORD),
		BPF_STMT(BPF_JMP | BPF_JA, 1),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, BTH_QPN_WORD),
		BPF_STMT(BPF_ALU | BPF_AND | BPF_K, QPN_MASK & ~(QPN_BLOCK_SIZE - 1)),
	};
	struct sock_fprog program = { 7, code };

	for (uint32_t block = 0; block < QPN_BLOCKS && program.len + 3U <= ARRAY_SIZE(code);
	     block++) {
		uint32_t process = fabric->directory->block_owners[block];
		const struct seat *seat = process ? seat_of(endpoint, process) : NULL;

		if (!seat)
			continue;
		code[program.len++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K,
								   block * QPN_BLOCK_SIZE, 0, 1);
		code[program.len++] =
			(struct sock_filter)BPF_STMT(BPF_RET | BPF_K, 1 + seat - endpoint->seats);
	}
	code[program.len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, 0);
	return setsockopt(endpoint->socket.fd, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program,
			  sizeof(program))
		       ? -errno
		       : 0;
}

void wire_steer(struct fabric *fabric)
{
	list_for_each(struct endpoint, endpoint, &fabric->endpoints, node) {
		if (endpoint->seat_count)
			steer(fabric, endpoint);
	}
}

static int add_seat(struct endpoint *endpoint)
{
	struct seat *seats =
		reallocarray(endpoint->seats, endpoint->seat_count + 1, sizeof(*seats));
	struct udp_socket socket = endpoint->socket;

	if (!seats)
		return -ENOMEM;
	endpoint->seats = seats;

	int error = udp_open(&socket, UDP_JOINS | UDP_TAKES_TRAINS |
					      (endpoint->is_private ? UDP_LOOPBACK_ONLY : 0));

	if (!error)
		seats[endpoint->seat_count++] = (struct seat){ .fd = socket.fd };
	return error;
}

int wire_open(struct fabric *fabric, const struct in6_addr *address, bool is_private,
	      const struct member *member, struct mail *answer)
{
	if (ip_is_multicast(address) || ip_is_wildcard(address))
		return -EINVAL;

	int error = endpoint_find(fabric, address, is_private)
			    ? 0
			    : endpoint_open(fabric, address, is_private);

	if (error || !member)
		return error;

	struct endpoint *endpoint = endpoint_find(fabric, address, is_private);
	struct seat *seat = seat_of(endpoint, member->process) ?: seat_of(endpoint, 0);

	if (!seat) {
		error = add_seat(endpoint);
		if (error)
			return error;
		seat = seat_of(endpoint, 0);
	}
	seat->process = member->process;
	error = steer(fabric, endpoint);
	if (error)
		return error;
	answer->body.number = endpoint->socket.port;
	answer->body.handle = endpoint->socket.ifindex;
	answer->fds[answer->fd_count++] = seat->fd;
	return 0;
}

int wire_join_group(struct fabric *fabric, const struct in6_addr *group)
{
	return endpoint_find(fabric, group, false) ? 0 : endpoint_open(fabric, group, false);
}

void wire_prune_groups(struct fabric *fabric)
{
	list_for_each(struct endpoint, endpoint, &fabric->endpoints, node) {
		const struct in6_addr *address = &endpoint->socket.address;
		uint32_t version;

		if (ip_is_multicast(address) &&
		    !directory_find_group(fabric->directory, address, &version))
			endpoint_free(fabric, endpoint);
	}
}

static void close_unused_network(struct timer *timer)
{
	struct fabric *fabric = container_of(timer, struct fabric, network_timer);

	list_for_each(struct member, member, &fabric->connections, node) {
		if (member->flags & MEMBER_NETWORK)
			return;
	}
	list_for_each(struct endpoint, endpoint, &fabric->endpoints, node) {
		if (!endpoint->is_private)
			endpoint_free(fabric, endpoint);
	}
}

void wire_forget(struct fabric *fabric, uint32_t process)
{
	if (list_is_empty(&fabric->endpoints))
		return;
	list_for_each(struct endpoint, endpoint, &fabric->endpoints, node) {
		struct seat *seat = seat_of(endpoint, process);

		if (seat)
			seat->process = 0;
	}
	wire_steer(fabric);
	wire_prune_groups(fabric);
	fabric->network_timer.expire = close_unused_network;
	timer_cancel(&fabric->timers, &fabric->network_timer);
	timer_expire_by(&fabric->timers, &fabric->network_timer,
			clock_now_ns() + NETWORK_LINGER_NS);
}

int wire_send(struct fabric *fabric, const struct envelope *envelope, const struct packet *packet)
{
	const struct endpoint *endpoint =
		endpoint_find(fabric, &envelope->source, envelope->source_port != ROCE_PORT);
	uint8_t bytes[PACKET_MAX_BYTES];
	uint32_t length = packet_length(packet);

	if (!endpoint)
		return -EADDRNOTAVAIL;
	packet_write(envelope, 0, packet, bytes);
	return udp_send(&endpoint->socket, envelope, &(struct train){ bytes, length, length }, 1,
			false);
}

void wire_execute_testaments(struct fabric *fabric, const struct member *member)
{
	struct testament testaments[TESTAMENTS];
	int fd = member->fds[MEMBER_SEGMENT];
	segment_ref ref = 0;

	if (pread(fd, &ref, sizeof(ref), offsetof(struct peer_root, testaments)) < 0 || !ref ||
	    pread(fd, testaments, sizeof(testaments), (off_t)segment_offset(ref)) !=
		    sizeof(testaments))
		return;
	for (const struct testament *will = testaments; will < testaments + TESTAMENTS; will++) {
		const struct member *peer = owner_of(fabric, will->peer_qpn);
		uint32_t heir = peer && will->envelope.source_port != ROCE_PORT ? peer->process : 0;
		struct packet ack = {
			.opcode = will->transport | PACKET_ACK,
			.tags = { .life = will->life, .run = will->run },
			.qpn = will->peer_qpn,
			.psn = will->psn,
			.syndrome = SYNDROME_ACK_NO_CREDITS,
			.msn = will->msn,
		};

		if (will->qpn && will->transport == PACKET_XRC)
			xrc_execute_testament(fabric, will);
		if (!will->qpn || directory_cut(fabric->directory, member->process, heir))
			continue;
		captures_record(member, &will->envelope, &ack, false);
		wire_send(fabric, &will->envelope, &ack);
	}
}

void wire_destroy(struct fabric *fabric)
{
	list_for_each(struct endpoint, endpoint, &fabric->endpoints, node)
		endpoint_free(fabric, endpoint);
}
