/* XRC through rdma_cm, with the library's QPs and domain or with a program's own. */
#include <rdma/rdma_verbs.h>

#include "cm_fixture.h"
#include "xrc_fixture.h"

/* Only rdma_create_ep() can give an id these types. */
static struct rdma_cm_id *new_xrc_id(int flags, enum ibv_qp_type type, uint16_t port)
{
	struct rdma_addrinfo info = {
		.ai_flags = flags,
		.ai_qp_type = type,
		.ai_port_space = RDMA_PS_IB,
		.ai_src_addr = flags ? ip_address(NULL, 0) : NULL,
		.ai_dst_addr = flags ? NULL : ip_address(NULL, port),
	};
	struct rdma_cm_id *id = NULL;

	rdma_create_ep(&id, &info, NULL, NULL);
	assert_int_equal(rdma_migrate_id(own(OBJECT_CM_ID, id), new_cm_channel()), 0);
	return id;
}

static struct cm_pair xrc_ids(void)
{
	struct cm_pair pair = { .listener = new_xrc_id(RAI_PASSIVE, IBV_QPT_XRC_RECV, 0) };

	assert_int_equal(rdma_listen(pair.listener, 0), 0);
	pair.client = new_xrc_id(0, IBV_QPT_XRC_SEND, port_of(pair.listener));
	return pair;
}

static void add_default_srq(struct rdma_cm_id *id, uint32_t depth)
{
	struct ibv_srq_init_attr attr = { .attr = { .max_wr = depth, .max_sge = 1 } };

	assert_int_equal(rdma_create_srq(id, NULL, &attr), 0);
}

/* The request goes through the connection of @client to the SRQ of @owner. */
static void perform_by_xrc(struct rdma_cm_id *client, struct rdma_cm_id *owner,
			   enum ibv_wr_opcode opcode)
{
	struct endpoint b = { .mr = new_buffer(owner), .srq = owner->srq };
	struct endpoint a = { .mr = new_buffer(client), .qp = client->qp };

	a.buffer = a.mr->addr;
	a.send_cq = client->send_cq;
	b.buffer = b.mr->addr;
	b.recv_cq = owner->recv_cq;
	assert_int_equal(ibv_get_srq_num(owner->srq, &b.srq_number), 0);
	if (is_send(opcode))
		expect_traffic(turn_to(&a, &b));
	else
		expect_transfer(turn_to(&a, &b), opcode, 100);
}

TEST(xrc_ids_connect_with_the_default_domain_srq_and_cqs)
{
	struct rdma_conn_param param = { .initiator_depth = 3, .retry_count = 5 };
	struct cm_pair pair = xrc_ids();

	assert_int_equal(rdma_connect(add_qp(pair.client), &param), 0);
	pair.server = add_qp(take_request(pair.listener)->id);
	add_default_srq(pair.server, 1000);
	assert_true(pair.server->recv_cq->cqe >= 1000);
	assert_int_equal(rdma_accept(pair.server, NULL), 0);

	struct rdma_conn_param *reply = &expect_cm_event(pair.client, ESTABLISHED)->param.conn;

	expect_cm_event(pair.server, ESTABLISHED);
	assert_int_equal(reply->qp_num, pair.server->qp->qp_num);
	assert_true(reply->srq);
	assert_int_equal(query_qp(pair.client->qp).retry_cnt, 5);
	assert_int_equal(query_qp(pair.client->qp).max_rd_atomic, 3);
	assert_int_equal(query_qp(pair.server->qp).max_dest_rd_atomic, 3);
	perform_by_xrc(pair.client, pair.server, IBV_WR_SEND);
	perform_by_xrc(pair.client, pair.server, IBV_WR_RDMA_READ);

	/* Every id of the device has the same domain. */
	add_default_srq(pair.listener, 1);
	perform_by_xrc(pair.client, pair.listener, IBV_WR_SEND);

	assert_int_equal(rdma_disconnect(pair.client), 0);
	expect_cm_event(pair.server, DISCONNECTED);
	assert_int_equal(rdma_disconnect(pair.server), 0);
	expect_cm_event(pair.client, DISCONNECTED);
	assert_int_equal(query_qp(pair.server->qp).qp_state, IBV_QPS_ERR);
}

TEST(the_cq_of_an_xrc_id_lasts_as_long_as_its_qp_or_srq)
{
	struct rdma_cm_id *id = xrc_ids().listener;
	struct ibv_srq_init_attr too_wide = { .attr = { .max_wr = 1, .max_sge = 1000 } };

	expect_errno(rdma_create_srq(id, NULL, &too_wide), EINVAL);
	assert_null(id->recv_cq);
	add_default_srq(id, 1);
	rdma_destroy_qp(add_qp(id));
	assert_non_null(id->recv_cq);
	rdma_destroy_srq(add_qp(id));
	assert_non_null(id->recv_cq);
	rdma_destroy_qp(id);
	assert_null(id->recv_cq);
	add_default_srq(id, 1);
	rdma_destroy_srq(id);
	assert_true(!id->recv_cq && !id->recv_cq_channel);
}

static void bring_up_by_cm(struct rdma_cm_id *id, struct endpoint *own)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		struct ibv_qp_attr attr = { .qp_state = state };
		int mask;

		assert_int_equal(rdma_init_qp_attr(id, &attr, &mask), 0);
		assert_int_equal(mask, IBV_QP_STATE | required_mask(own->qp->qp_type, state));
		assert_int_equal(ibv_modify_qp(own->qp, &attr, mask), 0);
	}
}

TEST(programs_can_connect_xrc_qps_of_their_own)
{
	struct cm_pair ids = xrc_ids();
	struct pair pair = xrc_pair_create(NO_FILE);
	struct rdma_conn_param param = { .qp_num = pair.a->qp->qp_num, .retry_count = 7 };
	uint8_t timeout = 17;

	assert_int_equal(rdma_set_option(ids.client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT,
					 &timeout, sizeof(timeout)),
			 0);
	assert_int_equal(rdma_connect(ids.client, &param), 0);
	ids.server = take_request(ids.listener)->id;
	bring_up_by_cm(ids.server, pair.b);
	param.qp_num = pair.b->qp->qp_num;
	assert_int_equal(rdma_accept(ids.server, &param), 0);
	expect_cm_event(ids.client, CONNECT_RESPONSE);
	bring_up_by_cm(ids.client, pair.a);
	assert_int_equal(rdma_establish(ids.client), 0);
	expect_cm_event(ids.server, ESTABLISHED);
	assert_int_equal(query_qp(pair.a->qp).timeout, timeout);
	expect_traffic(pair);
}

/* As libfabric does it. */
TEST(rc_ids_carry_xrc_qps_of_a_named_domain)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, NULL, 1);
	struct rdma_cm_id *client = resolve(new_id(RDMA_PS_TCP), NULL, port_of(listener));
	struct ibv_qp_init_attr_ex qp = { .cap = { 1, 0, 1, 0, 0 }, .qp_type = IBV_QPT_XRC_SEND };
	struct ibv_srq_init_attr_ex srq = {
		.attr = { .max_wr = 1, .max_sge = 1 },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_XRCD,
		.srq_type = IBV_SRQT_XRC,
		.xrcd = own(OBJECT_XRCD, open_xrcd(client->verbs, NO_FILE, O_CREAT)),
	};

	assert_int_equal(rdma_create_qp_ex(client, &qp), 0);
	assert_int_equal(rdma_connect(client, NULL), 0);

	struct rdma_cm_id *server = take_request(listener)->id;

	qp = (struct ibv_qp_init_attr_ex){ .qp_type = IBV_QPT_XRC_RECV,
					   .comp_mask = IBV_QP_INIT_ATTR_XRCD,
					   .xrcd = srq.xrcd };
	assert_int_equal(rdma_create_qp_ex(server, &qp), 0);
	assert_true(!client->recv_cq && !server->send_cq && !server->recv_cq);
	assert_int_equal(rdma_create_srq_ex(server, &srq), 0);
	assert_int_equal(rdma_accept(server, NULL), 0);
	expect_cm_event(client, ESTABLISHED);
	perform_by_xrc(client, server, IBV_WR_SEND);
}

TEST(xrc_connects_only_from_a_sender_to_a_receiver)
{
	struct rdma_conn_param param = { .qp_num = 5 };
	struct rdma_cm_id *rc = new_listener(RDMA_PS_IB, NULL, 1);
	uint16_t xrc_port = port_of(xrc_ids().listener);
	struct rdma_cm_id *misfits[] = { new_xrc_id(0, IBV_QPT_RC, xrc_port),
					 new_xrc_id(0, IBV_QPT_XRC_SEND, port_of(rc)) };

	for (size_t i = 0; i < COUNT_OF(misfits); i++) {
		assert_int_equal(rdma_connect(misfits[i], &param), 0);
		assert_int_equal(expect_cm_event(misfits[i], REJECTED)->status,
				 REJECTED_BY_CONSUMER);
	}
	expect_errno(rdma_connect(new_xrc_id(0, IBV_QPT_XRC_RECV, xrc_port), &param), EINVAL);
	expect_errno(rdma_listen(new_xrc_id(RAI_PASSIVE, IBV_QPT_XRC_SEND, 0), 0), EINVAL);
}
