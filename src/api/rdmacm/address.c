#include "api/rdmacm/address.h"

#include <stdlib.h>

#include "api/rdmacm/device.h"
#include "api/rdmacm/event.h"
#include "api/rdmacm/reasons.h"
#include "api/rdmacm/route.h"
#include "base/fd.h"
#include "base/identity.h"
#include "device/limits.h"

/* Linux's. A path's ACK timeout is one more, for the way there and back. */
#define PACKET_LIFETIME 16

#define SELECTOR_EXACTLY 2

/* The first of several agents picks the port, which may be in use at another. */
#define PORT_TRIES 16

int cma_parse_address(const struct sockaddr *socket, struct in6_addr *address)
{
	union socket_address copy;

	if (!socket)
		return refuse(-EINVAL, "the address is NULL");
	if (socket->sa_family != AF_INET && socket->sa_family != AF_INET6)
		return refuse(socket->sa_family == AF_IB ? -EAFNOSUPPORT : -EINVAL,
			      "the address's family is %u; it must be AF_INET or AF_INET6",
			      socket->sa_family);
	memcpy(&copy, socket, socket->sa_family == AF_INET ? sizeof(copy.v4) : sizeof(copy.v6));
	return ip_from_socket(&copy, address);
}

/* Keeps the family that @stored has, if any: a program may give IPv4 in the form of IPv6. */
static void store_address(struct sockaddr_storage *stored, const struct in6_addr *address,
			  uint16_t port, uint32_t ifindex)
{
	union socket_address socket = { .v6 = { AF_INET6, htons(port), .sin6_addr = *address } };

	if (stored->ss_family != AF_INET6 || !ip_is_v4(address)) {
		socket = (union socket_address){ .v6 = { 0 } };
		ip_to_socket(address, port, IN6_IS_ADDR_LINKLOCAL(address) ? ifindex : 0, &socket);
	}
	memcpy(stored, &socket, sizeof(socket));
}

/* The host's net.ipv6.bindv6only, which a new socket shows. */
static bool binds_v6_only(void)
{
	int fd = fd_adopt(socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0));
	int value = false;

	if (fd >= 0)
		getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &value, &(socklen_t){ sizeof(value) });
	fd_close(fd);
	return value;
}

static uint32_t place_flags(const struct cma_id *id)
{
	bool one_family = id->one_family > 0;

	if (id->one_family < 0)
		one_family = id->rdma.route.addr.src_addr.sa_family == AF_INET || binds_v6_only();
	return (id->reuses_address ? CM_PLACE_REUSES : 0) | (one_family ? CM_PLACE_ONE_FAMILY : 0);
}

int cma_set_place_flags(struct cma_id *id)
{
	return cma_call_for(
		id, &(struct cm_call){ .type = CM_CALL_SET_FLAGS, .place.flags = place_flags(id) });
}

/* Returns the port, or a negative errno. */
static int take_seats(struct cma_id *id, struct cma_device *const *devices, int count,
		      const struct in6_addr *address, uint16_t port)
{
	struct cm_call call = {
		.type = CM_CALL_BIND,
		.place = { *address, id->rdma.ps, port, place_flags(id) },
	};

	for (int i = 0; i < count; i++) {
		struct cm_answer answer;
		int error = cma_call(devices[i], &call, &answer)
				    ?: cma_seat_add(id, devices[i], answer.handle);

		if (error) {
			cma_seats_release(id, NULL);
			return error;
		}
		call.place.port = answer.port;
	}
	return call.place.port;
}

static int take_all_seats(struct cma_id *id, const struct in6_addr *wildcard, uint16_t port)
{
	struct cma_device *const *devices;
	int count = cma_open_devices(&devices);
	int tries = port ? 1 : PORT_TRIES;
	int result = count;

	while (count > 0 && tries--) {
		result = take_seats(id, devices, count, wildcard, port);
		if (result != -EADDRINUSE && result != -EADDRNOTAVAIL)
			break;
	}
	return result;
}

/* Returns the interface that has @source. */
static uint32_t attach(struct cma_id *id, struct cma_device *device, const struct in6_addr *source)
{
	struct rdma_ib_addr *shown = &id->rdma.route.addr.addr.ibaddr;
	struct gid_table gids;

	cma_read_gids(device, &gids);
	id->gid_index = cma_gid_index(&gids, source);
	id->path.local = gids.entries[id->gid_index].address;
	id->rdma.verbs = device->verbs;
	id->rdma.port_num = PORT_NUMBER;
	if (!id->rdma.pd)
		id->rdma.pd = device->pd;
	memcpy(&shown->sgid, &id->path.local, sizeof(shown->sgid));
	shown->pkey = htons(PORT_PKEY);
	return gids.entries[id->gid_index].ifindex;
}

/* libfabric binds localhost, and if that yields a device it offers no other address. */
static bool shows_device(const struct cma_device *device, const struct in6_addr *address)
{
	struct gid_table gids;

	cma_read_gids(device, &gids);
	return !ip_is_loopback(address) || ip_is_loopback(&gids.entries[0].address);
}

static int bind_address(struct cma_id *id, const struct sockaddr *socket)
{
	struct sockaddr_storage *source = &id->rdma.route.addr.src_storage;
	struct cma_device *device = NULL;
	struct in6_addr address;
	uint32_t ifindex = 0;
	int port = id->state == CMA_IDLE ? cma_parse_address(socket, &address)
					 : (cma_refuse_state(id, "have no address yet"), -EINVAL);

	if (port < 0)
		return port;
	source->ss_family = socket->sa_family;
	if (ip_is_wildcard(&address))
		port = take_all_seats(id, &address, port);
	else
		port = cma_find_owner(&address, &device)
			       ?: take_seats(id, &device, 1, &address, port);
	if (port < 0) {
		source->ss_family = AF_UNSPEC;
		return port;
	}
	if (device && shows_device(device, &address))
		ifindex = attach(id, device, &address);
	store_address(source, &address, port, ifindex);
	id->state = CMA_BOUND;
	return 0;
}

int rdma_bind_addr(struct rdma_cm_id *rdma, struct sockaddr *address)
{
	ENTER(CALL_rdma_bind_addr, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);

	return as_minus_one(with_cma_object(id, bind_address(id, address)));
}

static int start_listening(struct cma_id *id, int backlog)
{
	struct sockaddr_in any = { .sin_family = AF_INET };
	struct cm_call call = {
		.type = CM_CALL_LISTEN,
		.backlog = backlog > 0 ? backlog : 0,
		.message.transport = cma_transport(id),
	};

	if (id->rdma.qp_type == IBV_QPT_XRC_SEND)
		return refuse(-EINVAL, "an XRC_SEND id only connects; a listener must be XRC_RECV");

	int error = id->state == CMA_IDLE ? bind_address(id, (struct sockaddr *)&any) : 0;

	if (!error)
		error = cma_require_state(id, CMA_BOUND, "be new, or only bound");
	if (error)
		return error;
	error = cma_call_for(id, &call);
	if (error) /* The devices before the one that refused are listening. */
		cma_set_place_flags(id);
	else
		id->state = CMA_LISTENING;
	return error;
}

int rdma_listen(struct rdma_cm_id *rdma, int backlog)
{
	ENTER(CALL_rdma_listen, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);

	return as_minus_one(with_cma_object(id, start_listening(id, backlog)));
}

/* Shows both ends to the program, and finds the GIDs that stand for them. */
static void set_ends(struct cma_id *id, const struct cma_route *route, uint16_t source_port,
		     uint16_t destination_port)
{
	struct rdma_addr *shown = &id->rdma.route.addr;
	uint32_t ifindex = attach(id, route->device, &route->source);
	struct gid_table gids;

	cma_read_gids(route->device, &gids);
	id->path.is_looped = route->is_looped;
	id->path.remote = route->destination;
	if (route->is_looped && gid_table_find(&gids, &route->destination) < 0)
		id->path.remote = id->path.local;
	store_address(&shown->src_storage, &route->source, source_port, ifindex);
	store_address(&shown->dst_storage, &route->destination, destination_port, ifindex);
	memcpy(&shown->addr.ibaddr.dgid, &id->path.remote, sizeof(id->path.remote));
}

/* What goes wrong here is reported by an event. */
static int choose_route(struct cma_id *id, const struct sockaddr *destination)
{
	struct rdma_addr *shown = &id->rdma.route.addr;
	struct cma_route route = { 0 };
	int destination_port = cma_parse_address(destination, &route.destination);
	int port = cma_parse_address(&shown->src_addr, &route.source);

	if (id->state == CMA_IDLE || ip_is_wildcard(&route.source))
		route.source = ip_is_v4(&route.destination) ? ip_from_v4(INADDR_ANY) : in6addr_any;
	else if (ip_is_v4(&route.source) != ip_is_v4(&route.destination))
		return refuse(-EINVAL, "the source %s and the destination %s differ in IP version",
			      IP_TEXT(&route.source), IP_TEXT(&route.destination));
	if (destination->sa_family == AF_INET6)
		route.scope = ((const struct sockaddr_in6 *)destination)->sin6_scope_id;

	int error = cma_find_route(id, &route);

	if (error)
		return error;
	shown->src_addr.sa_family = destination->sa_family;
	shown->dst_addr.sa_family = destination->sa_family;
	if (id->state == CMA_IDLE)
		port = take_seats(id, &route.device, 1, &route.source, 0);
	if (port < 0)
		return port;
	cma_seats_release(id, route.device);
	set_ends(id, &route, port, destination_port);
	id->state = CMA_ADDRESS_RESOLVED;
	return 0;
}

static int check_families(const struct sockaddr *source, const struct sockaddr *destination)
{
	return require(source->sa_family == destination->sa_family,
		       "the source's family is %u, and the destination's is %u", source->sa_family,
		       destination->sa_family);
}

static int resolve_address(struct cma_id *id, const struct sockaddr *source,
			   const struct sockaddr *destination)
{
	int error = cma_parse_address(destination, &(struct in6_addr){ 0 });

	if (error < 0)
		return error;
	if (id->state == CMA_IDLE && source && source->sa_family != AF_UNSPEC) {
		error = check_families(source, destination) ?: bind_address(id, source);
		if (error)
			return error;
	}
	if (id->state != CMA_IDLE && (cma_require_state(id, CMA_BOUND, "be new, or only bound") ||
				      check_families(&id->rdma.route.addr.src_addr, destination)))
		return -EINVAL;

	struct cma_event *event = calloc(1, sizeof(*event));

	if (!event)
		return -ENOMEM;
	error = choose_route(id, destination);
	event->owner = id;
	event->rdma.event = error ? RDMA_CM_EVENT_ADDR_ERROR : RDMA_CM_EVENT_ADDR_RESOLVED;
	event->rdma.status = error;
	cma_post_event(event);
	return 0;
}

int rdma_resolve_addr(struct rdma_cm_id *rdma, struct sockaddr *source,
		      struct sockaddr *destination, int timeout_ms)
{
	ENTER(CALL_rdma_resolve_addr, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);

	return cma_complete(id, with_cma_object(id, resolve_address(id, source, destination)));
}

static void set_record(struct cma_id *id, enum ibv_mtu mtu)
{
	const struct rdma_ib_addr *ends = &id->rdma.route.addr.addr.ibaddr;

	id->record = (struct ibv_sa_path_rec){
		.dgid = ends->dgid,
		.sgid = ends->sgid,
		.hop_limit = DEFAULT_HOP_LIMIT,
		.traffic_class = id->path.traffic_class,
		.reversible = true,
		.numb_path = 1,
		.pkey = ends->pkey,
		.mtu_selector = SELECTOR_EXACTLY,
		.mtu = mtu,
		.rate_selector = SELECTOR_EXACTLY,
		.rate = IBV_RATE_100_GBPS,
		.packet_life_time_selector = SELECTOR_EXACTLY,
		.packet_life_time = id->ack_timeout > 0 ? id->ack_timeout - 1 : PACKET_LIFETIME,
	};
	id->rdma.route.path_rec = &id->record;
	id->rdma.route.num_paths = 1;
}

static int resolve_route(struct cma_id *id)
{
	struct ibv_port_attr port;

	if (id->state != CMA_ADDRESS_RESOLVED)
		return cma_refuse_state(id, "have just resolved its address, by rdma_resolve_addr");

	int error = -ibv_query_port(id->rdma.verbs, PORT_NUMBER, &port)
			    ?: cma_post(id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, NULL);

	if (error)
		return error;
	id->path.traffic_class = id->type_of_service;
	set_record(id, id->path.is_looped ? port.max_mtu : port.active_mtu);
	id->state = CMA_ROUTE_RESOLVED;
	return 0;
}

int rdma_resolve_route(struct rdma_cm_id *rdma, int timeout_ms)
{
	ENTER(CALL_rdma_resolve_route, as_minus_one);

	struct cma_id *id = to_cma_id(rdma);

	return cma_complete(id, with_cma_object(id, resolve_route(id)));
}

void cma_adopt_route(struct cma_id *id, struct cma_device *device, const struct cm_notice *request)
{
	const struct cm_message *message = &request->message;
	struct rdma_addr *shown = &id->rdma.route.addr;
	struct cm_ip_header header = { 0 };
	uint32_t ifindex = attach(id, device, &request->path.local);

	cm_ip_header_parse(message->private_data, &header);
	store_address(&shown->src_storage, &header.destination, (uint16_t)message->service,
		      ifindex);
	store_address(&shown->dst_storage, &header.source, header.source_port, ifindex);
	id->path = request->path;
	memcpy(&shown->addr.ibaddr.dgid, &id->path.remote, sizeof(id->path.remote));
	set_record(id, message->mtu);
	if (cma_is_datagram(id)) {
		id->rdma.route.path_rec = NULL;
		id->rdma.route.num_paths = 0;
		return;
	}
	id->record.flow_label = htonl(message->flow_label);
	id->record.hop_limit = message->hop_limit ? message->hop_limit : DEFAULT_HOP_LIMIT;
	id->record.packet_life_time = message->ack_timeout - !!message->ack_timeout;
}

struct ibv_ah_attr cma_ah_attr(const struct cma_id *id)
{
	return (struct ibv_ah_attr){
		.grh.dgid = id->record.dgid,
		.grh.flow_label = ntohl(id->record.flow_label),
		.grh.sgid_index = id->gid_index,
		.grh.hop_limit = id->record.hop_limit,
		.grh.traffic_class = id->record.traffic_class,
		.is_global = true,
		.port_num = PORT_NUMBER,
	};
}

static __be16 port_of(const struct sockaddr *socket)
{
	int port = cma_parse_address(socket, &(struct in6_addr){ 0 });

	return htons(port < 0 ? 0 : port);
}

__be16 rdma_get_src_port(struct rdma_cm_id *id)
{
	return port_of(&id->route.addr.src_addr);
}

__be16 rdma_get_dst_port(struct rdma_cm_id *id)
{
	return port_of(&id->route.addr.dst_addr);
}
