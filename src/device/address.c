#include "device/address.h"

#include <arpa/inet.h>
#include <netinet/ip.h>
#include <netinet/ip6.h>

#include "base/log.h"

#define IPV4_OFFSET 12 /* Within a GID. */
#define FLOW_LABEL_MASK 0xfffff

/* UDP, BTH, DETH and ICRC. */
#define DATAGRAM_OVERHEAD_BYTES (8 + 12 + 8 + 4)

static uint32_t ipv4_of(const struct in6_addr *address)
{
	return address->s6_addr32[IPV4_OFFSET / 4];
}

static struct in6_addr from_ipv4(uint32_t address)
{
	return (struct in6_addr){ .s6_addr32 = { 0, 0, htonl(0xffff), address } };
}

bool address_is_multicast(const struct in6_addr *address)
{
	return IN6_IS_ADDR_V4MAPPED(address) ? IN_MULTICAST(ntohl(ipv4_of(address)))
					     : IN6_IS_ADDR_MULTICAST(address);
}

uint32_t path_hash(const struct path *path, bool reversed)
{
	const struct in6_addr *from = reversed ? &path->destination : &path->source;
	const struct in6_addr *to = reversed ? &path->source : &path->destination;
	uint64_t hash = 0;

	if (!path->is_global)
		return 0;
	for (int word = 0; word < 4; word++) {
		hash ^= (uint64_t)from->s6_addr32[word] << 32 | to->s6_addr32[word];
		hash *= UINT64_C(0x9e3779b97f4a7c15);
		hash ^= hash >> 32;
	}
	return (uint32_t)hash | 1;
}

/* Zero over a header that holds its right checksum. */
static uint16_t ipv4_checksum(const struct iphdr *header)
{
	uint16_t words[sizeof(*header) / 2];
	uint32_t sum = 0;

	memcpy(words, header, sizeof(words));
	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		sum += words[i];
	sum = (sum & 0xffff) + (sum >> 16);
	return ~(sum + (sum >> 16));
}

void path_write_grh(const struct path *path, uint32_t payload_bytes, uint8_t grh[GRH_BYTES])
{
	uint16_t udp_bytes = DATAGRAM_OVERHEAD_BYTES + align_up(payload_bytes, 4);

	if (IN6_IS_ADDR_V4MAPPED(&path->destination)) {
		struct iphdr header = {
			.version = 4,
			.ihl = sizeof(header) / 4,
			.tos = path->traffic_class,
			.tot_len = htons(sizeof(header) + udp_bytes),
			.frag_off = htons(IP_DF),
			.ttl = path->hop_limit,
			.protocol = IPPROTO_UDP,
			.saddr = ipv4_of(&path->source),
			.daddr = ipv4_of(&path->destination),
		};

		header.check = ipv4_checksum(&header);
		memset(grh, 0, GRH_BYTES - sizeof(header));
		memcpy(grh + GRH_BYTES - sizeof(header), &header, sizeof(header));
	} else {
		struct ip6_hdr header = { .ip6_src = path->source, .ip6_dst = path->destination };

		header.ip6_flow = htonl(6U << 28 | path->traffic_class << 20 | path->flow_label);
		header.ip6_plen = htons(udp_bytes);
		header.ip6_nxt = IPPROTO_UDP;
		header.ip6_hlim = path->hop_limit;
		memcpy(grh, &header, sizeof(header));
	}
}

bool path_read_grh(const uint8_t grh[GRH_BYTES], struct path *path)
{
	struct iphdr v4;
	struct ip6_hdr v6;

	memcpy(&v6, grh, sizeof(v6));
	memcpy(&v4, grh + GRH_BYTES - sizeof(v4), sizeof(v4));

	/* An IPv6 source address can begin like an IPv4 header. Then the checksum decides. */
	bool may_be_v6 = v6.ip6_vfc >> 4 == 6;

	if (v4.version == 4 && (!may_be_v6 || !ipv4_checksum(&v4))) {
		*path = (struct path){
			.source = from_ipv4(v4.saddr),
			.destination = from_ipv4(v4.daddr),
			.traffic_class = v4.tos,
			.hop_limit = v4.ttl,
			.is_global = true,
		};
		return true;
	}
	*path = (struct path){
		.source = v6.ip6_src,
		.destination = v6.ip6_dst,
		.flow_label = ntohl(v6.ip6_flow) & FLOW_LABEL_MASK,
		.traffic_class = ntohl(v6.ip6_flow) >> 20,
		.hop_limit = v6.ip6_hlim,
		.is_global = true,
	};
	return may_be_v6;
}

static int find_gid(const struct gid_table *gids, const struct in6_addr *address)
{
	for (uint32_t index = 0; index < gids->count; index++) {
		if (IN6_ARE_ADDR_EQUAL(&gids->entries[index].address, address))
			return index;
	}
	return -ENOENT;
}

int gid_index_of(struct nic *nic, const struct in6_addr *address)
{
	int index = find_gid(&nic->gids, address);

	if (index >= 0)
		return index;
	nic->ops->refresh_gids(nic);
	return find_gid(&nic->gids, address);
}

static int check_reachable(struct nic *nic, const struct in6_addr *address)
{
	bool is_ipv4 = IN6_IS_ADDR_V4MAPPED(address);
	char text[INET6_ADDRSTRLEN];

	if ((is_ipv4 && address->s6_addr[IPV4_OFFSET] == IN_LOOPBACKNET) ||
	    address_is_multicast(address) || gid_index_of(nic, address) >= 0)
		return 0;
	inet_ntop(is_ipv4 ? AF_INET : AF_INET6, address->s6_addr + (is_ipv4 ? IPV4_OFFSET : 0),
		  text, sizeof(text));
	log_error("cannot reach %s: it is not an address of this host, and the device reaches no "
		  "other",
		  text);
	return -ENETUNREACH;
}

int path_resolve(struct nic *nic, const struct ibv_ah_attr *attr, struct path *path)
{
	const struct ibv_global_route *route = &attr->grh;
	uint32_t source = attr->is_global ? route->sgid_index : 0;

	if (source >= nic->gids.count)
		nic->ops->refresh_gids(nic);
	if (attr->port_num != PORT_NUMBER || source >= nic->gids.count)
		return -EINVAL;

	*path = (struct path){
		.source = nic->gids.entries[source].address,
		.destination = nic->gids.entries[source].address,
		.hop_limit = 1,
	};
	if (!attr->is_global)
		return 0;

	memcpy(&path->destination, &route->dgid, sizeof(path->destination));
	path->flow_label = route->flow_label & FLOW_LABEL_MASK;
	path->traffic_class = route->traffic_class;
	path->hop_limit = route->hop_limit;
	path->is_global = true;
	if (IN6_IS_ADDR_UNSPECIFIED(&path->destination) ||
	    (IN6_IS_ADDR_V4MAPPED(&path->destination) && !IN6_IS_ADDR_V4MAPPED(&path->source)))
		return -EINVAL;
	return check_reachable(nic, &path->destination);
}

int ah_init(struct ah *ah, struct ibv_pd *pd, const struct ibv_ah_attr *attr)
{
	struct nic *nic = nic_of(pd->context);

	if (!attr->is_global && !attr->dlid)
		return -EINVAL;

	int error = path_resolve(nic, attr, &ah->path);

	if (!error)
		error = object_add(pd->context, OBJECT_AH, &ah->node);
	if (error)
		return error;
	ah->ibv = (struct ibv_ah){ pd->context, pd, nic_next_serial(nic) };
	to_pd(pd)->users++;
	return 0;
}

void ah_destroy(struct ah *ah)
{
	to_pd(ah->ibv.pd)->users--;
	object_remove(ah->ibv.context, OBJECT_AH, &ah->node);
}
