#include "base/ip.h"

#include <arpa/inet.h>

uint64_t ip_hash(const struct in6_addr *address, uint64_t seed)
{
	for (int word = 0; word < 4; word++) {
		seed = (seed ^ address->s6_addr32[word]) * UINT64_C(0x9e3779b97f4a7c15);
		seed ^= seed >> 32;
	}
	return seed;
}

bool ip_parse(const char *text, struct in6_addr *address)
{
	struct in_addr v4;

	if (inet_pton(AF_INET, text, &v4) != 1)
		return inet_pton(AF_INET6, text, address) == 1;
	*address = ip_from_v4(v4.s_addr);
	return true;
}

const char *ip_format(const struct in6_addr *address, char text[static INET6_ADDRSTRLEN])
{
	return ip_is_v4(address)
		       ? inet_ntop(AF_INET, &address->s6_addr32[3], text, INET6_ADDRSTRLEN)
		       : inet_ntop(AF_INET6, address, text, INET6_ADDRSTRLEN);
}

socklen_t ip_to_socket(const struct in6_addr *address, uint16_t port, uint32_t ifindex,
		       union socket_address *socket)
{
	if (ip_is_v4(address)) {
		socket->v4 = (struct sockaddr_in){
			.sin_family = AF_INET,
			.sin_port = htons(port),
			.sin_addr.s_addr = ip_to_v4(address),
		};
		return sizeof(socket->v4);
	}
	socket->v6 = (struct sockaddr_in6){
		.sin6_family = AF_INET6,
		.sin6_port = htons(port),
		.sin6_addr = *address,
		.sin6_scope_id = ifindex,
	};
	return sizeof(socket->v6);
}

uint16_t ip_from_socket(const union socket_address *socket, struct in6_addr *address)
{
	bool is_v4 = socket->any.sa_family == AF_INET;

	*address = is_v4 ? ip_from_v4(socket->v4.sin_addr.s_addr) : socket->v6.sin6_addr;
	return ntohs(is_v4 ? socket->v4.sin_port : socket->v6.sin6_port);
}
