/* rdma_cm's port spaces: binding, listening, resolving, and the options that bear on them. */
#include <netdb.h>

#include "cm_fixture.h"

static struct rdma_cm_id *bound(enum rdma_port_space space, const char *address, uint16_t port)
{
	struct rdma_cm_id *id = new_id(space);

	assert_int_equal(rdma_bind_addr(id, ip_address(address, port)), 0);
	return id;
}

static struct rdma_cm_id *bound_to_share(const char *address, uint16_t port)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	set_switch(id, RDMA_OPTION_ID_REUSEADDR, true);
	assert_int_equal(rdma_bind_addr(id, ip_address(address, port)), 0);
	return id;
}

static void expect_no_listener(const char *address, uint16_t port)
{
	struct rdma_cm_id *client = add_qp(resolve(new_id(RDMA_PS_TCP), address, port));

	assert_int_equal(rdma_connect(client, NULL), 0);
	assert_int_equal(expect_cm_event(client, REJECTED)->status, 8);
	assert_int_equal(query_qp(client->qp).qp_state, IBV_QPS_ERR);
}

TEST(a_port_is_taken_in_its_own_space_until_its_id_goes)
{
	struct rdma_cm_id *first = bound(RDMA_PS_TCP, NULL, 0);
	struct rdma_cm_id *second = new_id(RDMA_PS_TCP);
	uint16_t port = port_of(first);

	assert_int_not_equal(port, 0);
	require_address(rdma_get_local_addr(first), NULL, port);
	expect_errno(rdma_bind_addr(first, ip_address(NULL, 0)), EINVAL);
	expect_errno(rdma_bind_addr(second, ip_address(NULL, port)), EADDRINUSE);
	expect_errno(rdma_bind_addr(second, ip_address("0.0.0.0", port)), EADDRNOTAVAIL);
	bound(RDMA_PS_UDP, NULL, port);
	destroy(first);
	assert_int_equal(rdma_bind_addr(second, ip_address(NULL, port)), 0);
}

TEST(only_the_hosts_addresses_can_be_bound)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	expect_errno(rdma_bind_addr(id, ip_address("203.0.113.77", 0)), EADDRNOTAVAIL);
	expect_errno(rdma_bind_addr(id, &(struct sockaddr){ .sa_family = AF_UNIX }), EINVAL);
	expect_errno(rdma_bind_addr(id, NULL), EINVAL);
	assert_int_equal(rdma_get_src_port(id), 0);
}

TEST(a_bind_gives_the_listed_context_but_not_for_a_wildcard_or_a_second_address_on_loopback)
{
	const struct sockaddr_in *main = (struct sockaddr_in *)ip_address(NULL, 0);
	bool has_only_loopback = main->sin_addr.s_addr == htonl(INADDR_LOOPBACK);
	int count;
	struct ibv_context **list = rdma_get_devices(&count);
	struct ibv_context *context = list[0];

	assert_true(count == 1 && !list[1]);
	rdma_free_devices(list);
	assert_ptr_equal(bound(RDMA_PS_TCP, NULL, 0)->verbs, context);
	assert_null(bound(RDMA_PS_TCP, "0.0.0.0", 0)->verbs);
	assert_ptr_equal(bound(RDMA_PS_TCP, "127.0.0.1", 0)->verbs,
			 has_only_loopback ? context : NULL);
	assert_ptr_equal(cm_pair_open("127.0.0.1").server->verbs, context);
}

TEST(reuseaddr_shares_a_port_with_all_but_a_listener)
{
	struct rdma_cm_id *first = bound_to_share(NULL, 0);
	struct rdma_cm_id *second = bound_to_share(NULL, port_of(first));
	struct rdma_cm_id *late = new_id(RDMA_PS_TCP);
	uint16_t port = port_of(second);

	set_switch(late, RDMA_OPTION_ID_REUSEADDR, true);
	expect_errno(rdma_bind_addr(new_id(RDMA_PS_TCP), ip_address(NULL, port)), EADDRINUSE);
	expect_errno(rdma_listen(first, 1), EADDRINUSE);
	destroy(second);
	assert_int_equal(rdma_listen(first, 1), 0);
	expect_errno(rdma_bind_addr(late, ip_address(NULL, port)), EADDRINUSE);
}

/* It is also run with a device for each of these addresses. */
TEST(a_listen_that_fails_leaves_the_id_as_it_was)
{
	struct rdma_cm_id *wildcard = bound_to_share("0.0.0.0", 0);
	uint16_t port = port_of(wildcard);
	struct rdma_cm_id *rival = bound_to_share("127.0.0.3", port);

	expect_errno(rdma_listen(wildcard, 1), EADDRNOTAVAIL);
	destroy(bound_to_share("127.0.0.2", port));
	expect_no_listener("127.0.0.2", port);
	destroy(rival);
	assert_int_equal(rdma_listen(wildcard, 1), 0);
	connect_to(wildcard, new_client(wildcard, "127.0.0.2"));
}

TEST(listening_binds_an_unbound_id_to_the_ipv4_wildcard)
{
	struct rdma_cm_id *listener = new_id(RDMA_PS_TCP);

	assert_int_equal(rdma_listen(listener, 1), 0);
	require_address(rdma_get_local_addr(listener), "0.0.0.0", port_of(listener));
	connect_to(listener, new_client(listener, NULL));
	connect_to(listener, new_client(listener, "127.0.0.9"));
	connect_to(listener, new_client(listener, "0.0.0.0"));
	need_ipv6();
	expect_no_listener("::1", port_of(listener));
}

TEST(a_listener_hears_only_its_address)
{
	expect_no_listener("127.0.0.2", port_of(new_listener(RDMA_PS_TCP, "127.0.0.1", 1)));
	expect_no_listener("127.0.0.1", port_of(new_listener(RDMA_PS_UDP, "127.0.0.1", 1)));
	expect_no_listener("127.0.0.1", port_of(bound(RDMA_PS_TCP, "127.0.0.1", 0)));
}

TEST(the_ipv6_wildcard_hears_ipv4_unless_it_is_afonly)
{
	struct rdma_cm_id *both = new_id(RDMA_PS_TCP);
	struct rdma_cm_id *only = bound(RDMA_PS_TCP, "::", 0);

	need_ipv6();
	set_switch(both, RDMA_OPTION_ID_AFONLY, false);
	assert_int_equal(rdma_bind_addr(both, ip_address("::", 0)) || rdma_listen(both, 1), 0);
	connect_to(both, new_client(both, "::1"));
	connect_to(both, new_client(both, "::ffff:127.0.0.1"));
	require_address(rdma_get_local_addr(connect_to(both, new_client(both, "127.0.0.1"))),
			"127.0.0.1", port_of(both));
	expect_errno(rdma_bind_addr(new_id(RDMA_PS_TCP), ip_address("0.0.0.0", port_of(both))),
		     EADDRNOTAVAIL);

	set_switch(only, RDMA_OPTION_ID_AFONLY, true);
	assert_int_equal(rdma_listen(only, 1), 0);
	connect_to(only, new_client(only, "::1"));
	expect_no_listener("127.0.0.1", port_of(only));
	bound(RDMA_PS_TCP, "0.0.0.0", port_of(only));
}

TEST(a_client_keeps_the_source_that_it_names)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, NULL, 1);
	struct rdma_cm_id *client = bound(RDMA_PS_TCP, "127.0.0.7", 0);
	uint16_t port = port_of(client);

	expect_errno(rdma_resolve_addr(client, NULL, ip_address("::1", 1), 1), EINVAL);

	struct rdma_cm_id *server =
		connect_to(listener, add_qp(resolve(client, NULL, port_of(listener))));

	require_address(rdma_get_peer_addr(server), "127.0.0.7", port);
	pass_message(client, server);
	pass_message(server, client);
}

TEST(another_host_is_out_of_reach_and_that_is_explained)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct sockaddr *remote = ip_address("203.0.113.77", 1);

	stderr_capture();

	int result = rdma_resolve_addr(id, NULL, remote, 1);

	assert_int_equal(stderr_release_and_count_lines(), 1);
	assert_int_equal(result, 0);
	assert_int_equal(expect_cm_event(id, ADDR_ERROR)->status, -ENETUNREACH);
	resolve(id, NULL, 1);
}

TEST(calls_out_of_order_are_refused)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct rdma_conn_param param = { .qp_num = 5 };
	struct ibv_qp_init_attr attr = { .qp_type = IBV_QPT_RC };

	expect_errno(rdma_resolve_route(id, 1), EINVAL);
	expect_errno(rdma_create_qp(id, NULL, &attr), EINVAL);
	expect_errno(rdma_connect(id, &param), EINVAL);
	expect_errno(rdma_disconnect(id), EINVAL);
	resolve(id, NULL, 1);
	expect_errno(rdma_listen(id, 1), EINVAL);
	expect_errno(rdma_connect(id, NULL), EINVAL);
	expect_errno(rdma_accept(id, &param), EINVAL);
	expect_errno(rdma_reject(id, NULL, 0), EINVAL);
	expect_errno(rdma_establish(id), EINVAL);
	expect_errno(rdma_notify(id, IBV_EVENT_COMM_EST), EINVAL);
	expect_errno(rdma_disconnect(id), EINVAL);
	expect_errno(rdma_set_option(id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &param, 4), EINVAL);
	expect_errno(rdma_set_option(id, RDMA_OPTION_ID, 99, &param, 4), ENOSYS);
	expect_errno(rdma_create_id(NULL, &id, NULL, 99), EINVAL);
	expect_no_cm_event(id);
}

TEST(getaddrinfo_fills_in_the_side_and_the_service)
{
	struct rdma_addrinfo passive = { .ai_flags = RAI_PASSIVE, .ai_family = AF_INET };
	struct rdma_addrinfo datagram = { .ai_flags = RAI_NUMERICHOST,
					  .ai_port_space = RDMA_PS_UDP,
					  .ai_src_addr = ip_address("::1", 0),
					  .ai_src_len = sizeof(struct sockaddr_in6) };
	struct rdma_addrinfo *info;

	assert_int_equal(rdma_getaddrinfo(NULL, "7471", &passive, &info), 0);
	assert_true(info->ai_qp_type == IBV_QPT_RC && info->ai_port_space == RDMA_PS_TCP);
	assert_true(info->ai_flags == RAI_PASSIVE && !info->ai_dst_len);
	assert_memory_equal(info->ai_src_addr, ip_address("0.0.0.0", 7471), info->ai_src_len);
	rdma_freeaddrinfo(info);

	assert_int_equal(rdma_getaddrinfo("fd00::5", "9", &datagram, &info), 0);
	assert_true(info->ai_qp_type == IBV_QPT_UD && info->ai_family == AF_INET6);
	require_address(info->ai_dst_addr, "fd00::5", 9);
	require_address(info->ai_src_addr, "::1", 0);
	rdma_freeaddrinfo(info);

	assert_int_equal(rdma_getaddrinfo("no number", "9", &datagram, &info), EAI_NONAME);
	expect_errno(rdma_getaddrinfo(NULL, NULL, NULL, &info), EINVAL);
}

TEST(getaddrinfo_refuses_hints_that_it_cannot_meet)
{
	struct rdma_addrinfo ud = { .ai_qp_type = IBV_QPT_UD, .ai_port_space = RDMA_PS_TCP };
	struct rdma_addrinfo rc = { .ai_qp_type = IBV_QPT_RC, .ai_port_space = RDMA_PS_UDP };
	struct rdma_addrinfo by_subnet_manager = { .ai_flags = 0x10 }; /* RAI_SA */
	struct rdma_addrinfo *info;

	assert_int_equal(rdma_getaddrinfo("127.0.0.1", "9", &ud, &info), EAI_SOCKTYPE);
	assert_int_equal(rdma_getaddrinfo("127.0.0.1", "9", &rc, &info), EAI_SOCKTYPE);
	expect_errno(rdma_getaddrinfo("127.0.0.1", "9", &by_subnet_manager, &info), EOPNOTSUPP);

	ud.ai_port_space = RDMA_PS_IB;
	assert_int_equal(rdma_getaddrinfo("127.0.0.1", "9", &ud, &info), 0);
	rdma_freeaddrinfo(info);
}
