/* The UDP port space: finding a server's UD QP, and multicast groups. */
#include <rdma/rdma_verbs.h>

#include "cm_fixture.h"

#define GROUP "239.7.7.7"
#define DATAGRAM_BYTES 64

static void send_datagram(struct rdma_cm_id *from, const struct rdma_cm_event *destination)
{
	const struct rdma_ud_param *where = &destination->param.ud;
	struct ibv_mr *source = new_buffer(from);

	assert_int_equal(where->qkey, RDMA_UDP_QKEY);
	assert_int_equal(rdma_post_ud_send(from, NULL, source->addr, DATAGRAM_BYTES, source, 0,
					   new_ah(from->pd, where->ah_attr), where->qp_num),
			 0);
	expect_success(from->send_cq, 0);
}

static void post_receive(struct rdma_cm_id *id)
{
	struct ibv_mr *target = new_buffer(id);

	assert_int_equal(rdma_post_recv(id, NULL, target->addr, KIB, target), 0);
}

static void expect_datagram(struct rdma_cm_id *to, struct rdma_cm_id *from)
{
	struct ibv_wc wc = expect_success(to->recv_cq, 0);

	assert_true(wc.byte_len == GRH_BYTES + DATAGRAM_BYTES && wc.src_qp == from->qp->qp_num);
}

TEST(a_client_learns_the_servers_qp)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_UDP, "0.0.0.0", 1);
	struct rdma_cm_id *client = new_client(listener, "127.0.0.1");
	uint8_t data[181];
	struct rdma_conn_param param = { .private_data = data, .private_data_len = 181 };

	fill(data, sizeof(data));
	expect_errno(rdma_connect(client, &param), EINVAL);
	param.private_data_len = 180;
	assert_int_equal(rdma_connect(client, &param), 0);

	struct rdma_cm_event *event = take_request(listener);
	struct rdma_cm_id *server = add_qp(event->id);

	assert_int_equal(event->param.ud.private_data_len, 180);
	assert_memory_equal(event->param.ud.private_data, data, 180);
	expect_errno(rdma_accept(server, &param), EINVAL);
	param.private_data_len = 136;
	assert_int_equal(rdma_accept(server, &param), 0);
	event = expect_cm_event(client, ESTABLISHED);
	assert_int_equal(event->param.ud.private_data_len, 136);
	assert_memory_equal(event->param.ud.private_data, data, 136);

	post_receive(server);
	send_datagram(client, event);
	expect_datagram(server, client);
	expect_no_cm_event(server);
}

TEST(a_failed_request_is_unreachable_with_its_status)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_UDP, NULL, 1);
	struct rdma_cm_id *refused = new_client(listener, NULL);
	struct rdma_cm_id *late = new_client(listener, NULL);

	assert_int_equal(rdma_connect(refused, NULL), 0);
	assert_int_equal(rdma_reject(take_request(listener)->id, "no", 3), 0);

	struct rdma_cm_event *event = expect_cm_event(refused, UNREACHABLE);

	assert_int_equal(event->status, 2);
	assert_string_equal(event->param.ud.private_data, "no");
	destroy(listener);
	assert_int_equal(rdma_connect(late, NULL), 0);
	assert_int_equal(expect_cm_event(late, UNREACHABLE)->status, 1);
}

static struct rdma_cm_id *new_member(uint32_t flags, struct rdma_cm_event **event)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_UDP);
	struct rdma_cm_join_mc_attr_ex attr = {
		.comp_mask = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
		.join_flags = flags,
		.addr = ip_address(GROUP, 0),
	};

	assert_int_equal(rdma_resolve_addr(id, NULL, attr.addr, 1), 0);
	expect_cm_event(id, ADDR_RESOLVED);
	post_receive(add_qp(id));
	assert_int_equal(rdma_join_multicast_ex(id, &attr, id), 0);
	*event = expect_cm_event(id, MULTICAST_JOIN);
	assert_ptr_equal((*event)->param.ud.private_data, id);
	return id;
}

TEST(full_members_receive_until_they_leave)
{
	struct rdma_cm_event *group;
	struct rdma_cm_id *stays = new_member(RDMA_MC_JOIN_FLAG_FULLMEMBER, &group);
	struct rdma_cm_id *leaves = new_member(RDMA_MC_JOIN_FLAG_FULLMEMBER, &group);
	struct rdma_cm_id *sender = new_member(RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, &group);

	send_datagram(sender, group);
	expect_datagram(stays, sender);
	expect_datagram(leaves, sender);
	post_receive(stays);
	post_receive(leaves);
	assert_int_equal(rdma_leave_multicast(leaves, ip_address(GROUP, 0)), 0);
	expect_errno(rdma_leave_multicast(leaves, ip_address(GROUP, 0)), EADDRNOTAVAIL);
	send_datagram(sender, group);
	expect_datagram(stays, sender);
	expect_no_wc(leaves->recv_cq);
	expect_no_wc(sender->recv_cq);
}

TEST(a_join_needs_a_group_and_a_bound_datagram_id)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_UDP);
	struct rdma_cm_id *stream = new_id(RDMA_PS_TCP);
	struct sockaddr *group = ip_address(GROUP, 0);

	expect_errno(rdma_join_multicast(id, group, NULL), EINVAL);
	assert_int_equal(rdma_bind_addr(id, ip_address(NULL, 0)), 0);
	assert_int_equal(rdma_bind_addr(stream, ip_address(NULL, 0)), 0);
	expect_errno(rdma_join_multicast(stream, group, NULL), EINVAL);
	expect_errno(rdma_join_multicast(id, ip_address("10.0.0.1", 0), NULL), EINVAL);

	/* Leaving withdraws the event of the join. */
	assert_int_equal(rdma_join_multicast(id, group, NULL), 0);
	assert_int_equal(rdma_leave_multicast(id, group), 0);
	expect_no_cm_event(id);
}
