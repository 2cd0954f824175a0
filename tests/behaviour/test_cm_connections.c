/* Connections through rdma_cm: making, refusing and ending them, and what they give the QP. */
#include <rdma/rdma_verbs.h>

#include "cm_fixture.h"

static const struct {
	const char *name;
	const char *address;
} addresses[] = { { "127.0.0.1", "127.0.0.1" }, { "::1", "::1" }, { "the host's own", NULL } };

/* The client has asked, and the server's id has no QP yet. */
static struct cm_pair pair_requested(struct rdma_conn_param *param, struct rdma_cm_event **request)
{
	struct cm_pair pair = { .listener = new_listener(RDMA_PS_TCP, NULL, 1) };

	pair.client = new_client(pair.listener, NULL);
	assert_int_equal(rdma_connect(pair.client, param), 0);

	struct rdma_cm_event *event = take_request(pair.listener);

	pair.server = event->id;
	if (request)
		*request = event;
	return pair;
}

TEST_EACH(a_connection_carries_data_both_ways, addresses)
{
	if (row->address && strchr(row->address, ':'))
		need_ipv6();

	struct cm_pair pair = cm_pair_open(row->address);

	pass_message(pair.client, pair.server);
	pass_message(pair.server, pair.client);
	require_address(rdma_get_local_addr(pair.server), row->address, port_of(pair.listener));
	require_address(rdma_get_peer_addr(pair.server), row->address, port_of(pair.client));
	assert_int_equal(rdma_get_dst_port(pair.client), rdma_get_src_port(pair.listener));
	assert_int_equal(pair.server->route.num_paths, 1);
	assert_int_equal(pair.client->route.path_rec->mtu, IBV_MTU_4096);
}

TEST(each_side_gets_the_others_parameters)
{
	struct rdma_conn_param asked = { .responder_resources = 3,
					 .initiator_depth = 5,
					 .retry_count = 4,
					 .rnr_retry_count = 2 };
	struct rdma_conn_param given = { .responder_resources = 4,
					 .initiator_depth = 1,
					 .rnr_retry_count = 6 };
	struct rdma_cm_event *request;
	struct cm_pair pair = pair_requested(&asked, &request);
	const struct rdma_conn_param *seen = &request->param.conn;

	assert_true(seen->responder_resources == 5 && seen->initiator_depth == 3);
	assert_true(seen->retry_count == 4 && seen->qp_num == pair.client->qp->qp_num);
	expect_errno(rdma_accept(add_qp(pair.server),
				 &(struct rdma_conn_param){ .initiator_depth = 200 }),
		     EINVAL);
	assert_int_equal(rdma_accept(pair.server, &given), 0);
	seen = &expect_cm_event(pair.client, ESTABLISHED)->param.conn;
	assert_true(seen->responder_resources == 1 && seen->initiator_depth == 4);

	struct ibv_qp_attr client = query_qp(pair.client->qp);
	struct ibv_qp_attr server = query_qp(pair.server->qp);

	assert_true(client.qp_state == IBV_QPS_RTS && server.qp_state == IBV_QPS_RTS);
	assert_true(client.max_rd_atomic == 4 && client.max_dest_rd_atomic == 1);
	assert_true(server.max_rd_atomic == 1 && server.max_dest_rd_atomic == 4);
	assert_true(client.rnr_retry == 6 && server.rnr_retry == 2);
	assert_true(client.retry_cnt == 4 && server.retry_cnt == 4);
	assert_true(client.timeout == 17 && server.timeout == 17);
	assert_true(client.sq_psn == server.rq_psn && client.rq_psn == server.sq_psn);
	assert_int_equal(server.qp_access_flags, ACCESS_REMOTE);
}

static struct rdma_conn_param device_depths(void)
{
	struct ibv_device_attr attr;

	assert_int_equal(ibv_query_device(new_context(), &attr), 0);
	return (struct rdma_conn_param){ .responder_resources = attr.max_qp_rd_atom,
					 .initiator_depth = attr.max_qp_init_rd_atom };
}

static const struct {
	const char *name;
	bool are_named;
	bool are_echoed;
} depths[] = {
	{ "the device's", true, false },
	{ "the device's, echoed", true, true },
	{ "the library's", false, false },
	{ "the library's, echoed", false, true },
};

TEST_EACH(the_greatest_depths_connect, depths)
{
	struct rdma_conn_param most = device_depths();
	struct rdma_conn_param param = { .responder_resources = RDMA_MAX_RESP_RES,
					 .initiator_depth = RDMA_MAX_INIT_DEPTH };
	struct rdma_cm_event *request;

	if (row->are_named)
		param = most;

	struct cm_pair pair = pair_requested(&param, &request);

	assert_false(
		rdma_accept(add_qp(pair.server), row->are_echoed ? &request->param.conn : &param));
	expect_cm_event(pair.client, ESTABLISHED);

	struct ibv_qp_attr qps[] = { query_qp(pair.client->qp), query_qp(pair.server->qp) };

	for (int i = 0; i < 2; i++) {
		assert_int_equal(qps[i].max_rd_atomic, most.responder_resources);
		assert_int_equal(qps[i].max_dest_rd_atomic, most.responder_resources);
	}
}

TEST(the_tos_and_the_ack_timeout_reach_both_qps)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, NULL, 1);
	struct rdma_cm_id *client = new_id(RDMA_PS_TCP);

	assert_false(
		rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){ 96 }, 1));
	assert_false(rdma_set_option(client, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT,
				     &(uint8_t){ 12 }, 1));
	add_qp(resolve(client, NULL, port_of(listener)));

	struct ibv_qp *qps[] = { client->qp, connect_to(listener, client)->qp };

	for (int i = 0; i < 2; i++) {
		assert_int_equal(query_qp(qps[i]).ah_attr.grh.traffic_class, 96);
		assert_int_equal(query_qp(qps[i]).timeout, 12);
	}
}

static void require_private_data(const struct rdma_cm_event *event, const uint8_t *data,
				 uint8_t bytes)
{
	assert_int_equal(event->param.conn.private_data_len, bytes);
	assert_memory_equal(event->param.conn.private_data, data, bytes);
}

TEST(private_data_travels_up_to_its_limit)
{
	uint8_t data[UINT8_MAX];
	struct rdma_conn_param param = { .private_data = data, .private_data_len = 56 };
	struct rdma_cm_event *request;

	fill(data, sizeof(data));

	struct cm_pair pair = pair_requested(&param, &request);

	require_private_data(request, data, 56);
	param.private_data_len = 57;
	expect_errno(rdma_connect(new_client(pair.listener, NULL), &param), EINVAL);
	param.private_data_len = 197;
	expect_errno(rdma_accept(add_qp(pair.server), &param), EINVAL);
	param.private_data_len = 196;
	assert_int_equal(rdma_accept(pair.server, &param), 0);
	require_private_data(expect_cm_event(pair.client, ESTABLISHED), data, 196);
}

TEST(a_refusal_carries_its_data_padded_with_zeros)
{
	uint8_t data[149] = "no";
	struct cm_pair pair = pair_requested(NULL, NULL);

	expect_errno(rdma_reject(pair.server, data, 149), EINVAL);
	assert_int_equal(rdma_reject(pair.server, data, 2), 0);

	struct rdma_cm_event *event = expect_cm_event(pair.client, REJECTED);

	assert_int_equal(event->status, REJECTED_BY_CONSUMER);
	require_private_data(event, data, 148);
	expect_errno(rdma_accept(add_qp(pair.server), NULL), EINVAL);
	expect_no_cm_event(pair.server);
}

TEST(destroying_a_request_or_its_listener_refuses_it)
{
	struct cm_pair pair = pair_requested(NULL, NULL);
	struct rdma_cm_id *unseen = new_client(pair.listener, NULL);
	int fd = pair.listener->channel->fd;

	destroy(pair.server);
	assert_int_equal(expect_cm_event(pair.client, REJECTED)->status, REJECTED_BY_CONSUMER);
	assert_int_equal(rdma_connect(unseen, NULL), 0);
	assert_true(readable_within(fd, PATIENCE_MS));
	destroy(pair.listener);
	assert_int_equal(expect_cm_event(unseen, REJECTED)->status, REJECTED_BY_CONSUMER);
	assert_false(readable_within(fd, 0));
}

TEST(a_request_whose_client_has_gone_cannot_be_accepted)
{
	struct cm_pair pair = pair_requested(NULL, NULL);

	destroy(pair.client);
	expect_errno(rdma_accept(add_qp(pair.server), NULL), EINVAL);
	expect_no_cm_event(pair.server);
}

TEST(a_server_may_take_its_time_to_listen_and_to_accept)
{
	struct rdma_cm_id *listener = new_id(RDMA_PS_TCP);

	assert_int_equal(rdma_bind_addr(listener, ip_address(NULL, 0)), 0);

	struct rdma_cm_id *client = new_client(listener, NULL);

	assert_int_equal(rdma_connect(client, NULL) || rdma_listen(listener, 1), 0);

	struct rdma_cm_id *server = take_request(listener)->id;

	assert_false(readable_within(listener->channel->fd, 700));
	assert_int_equal(rdma_accept(add_qp(server), NULL), 0);
	expect_cm_event(client, ESTABLISHED);
}

TEST(a_request_beyond_the_backlog_waits_for_room)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, NULL, 1);
	struct rdma_cm_id *clients[] = { new_client(listener, NULL), new_client(listener, NULL) };

	assert_int_equal(rdma_connect(clients[0], NULL) || rdma_connect(clients[1], NULL), 0);
	for (int i = 0; i < 2; i++) {
		assert_int_equal(take_request(listener)->param.conn.qp_num, clients[i]->qp->qp_num);
		assert_false(readable_within(listener->channel->fd, 0));
	}
}

TEST(a_backlog_of_zero_holds_many)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, NULL, 0);
	struct rdma_conn_param param = { 0 };

	for (param.qp_num = 1; param.qp_num <= 200; param.qp_num++)
		assert_false(rdma_connect(resolve(new_id(RDMA_PS_TCP), NULL, port_of(listener)),
					  &param));
	for (uint32_t qpn = 1; qpn <= 200; qpn++)
		assert_int_equal(take_request(listener)->param.conn.qp_num, qpn);
}

static void move_own_qp(struct rdma_cm_id *id, struct ibv_qp *qp, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state };
	int mask;

	assert_int_equal(rdma_init_qp_attr(id, &attr, &mask), 0);
	assert_int_equal(ibv_modify_qp(qp, &attr, mask), 0);
}

/* The client has a QP of its own in RTS, and has not yet confirmed the server's reply. */
static struct cm_pair pair_replied(struct ibv_qp **qp)
{
	struct cm_pair pair = { .listener = new_listener(RDMA_PS_TCP, NULL, 1) };

	pair.client = resolve(new_id(RDMA_PS_TCP), NULL, port_of(pair.listener));

	struct ibv_qp_init_attr init = minimal_qp(new_cq(pair.client->verbs, 4), IBV_QPT_RC);
	struct ibv_qp_attr early = { .qp_state = IBV_QPS_RTR };

	*qp = own(OBJECT_QP, ibv_create_qp(pair.client->pd, &init));
	assert_false(
		rdma_connect(pair.client, &(struct rdma_conn_param){ .qp_num = (*qp)->qp_num }));
	expect_errno(rdma_init_qp_attr(pair.client, &early, &(int){ 0 }), EINVAL);
	pair.server = add_qp(take_request(pair.listener)->id);
	assert_int_equal(rdma_accept(pair.server, NULL), 0);
	assert_int_equal(expect_cm_event(pair.client, CONNECT_RESPONSE)->param.conn.qp_num,
			 pair.server->qp->qp_num);
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		move_own_qp(pair.client, *qp, state);
	expect_no_cm_event(pair.server);
	return pair;
}

TEST(a_client_with_its_own_qp_establishes_by_hand)
{
	struct ibv_qp *qp;
	struct cm_pair pair = pair_replied(&qp);
	struct ibv_send_wr send = { .opcode = IBV_WR_SEND };
	struct ibv_send_wr *bad;

	assert_int_equal(rdma_establish(pair.client), 0);
	expect_cm_event(pair.server, ESTABLISHED);
	expect_no_cm_event(pair.client);
	assert_int_equal(rdma_post_recvv(pair.server, NULL, NULL, 0), 0);
	assert_int_equal(ibv_post_send(qp, &send, &bad), 0);
	expect_success(pair.server->recv_cq, 0);
}

TEST(a_client_may_refuse_the_reply)
{
	struct cm_pair pair = pair_replied(&(struct ibv_qp *){ NULL });

	assert_int_equal(rdma_reject(pair.client, NULL, 0), 0);
	assert_int_equal(expect_cm_event(pair.server, REJECTED)->status, REJECTED_BY_CONSUMER);
	assert_int_equal(query_qp(pair.server->qp).qp_state, IBV_QPS_ERR);
}

TEST(notify_establishes_a_server_once)
{
	struct cm_pair pair = pair_replied(&(struct ibv_qp *){ NULL });

	assert_int_equal(rdma_notify(pair.server, IBV_EVENT_COMM_EST), 0);
	expect_cm_event(pair.server, ESTABLISHED);
	expect_errno(rdma_notify(pair.server, IBV_EVENT_COMM_EST), EISCONN);
	assert_int_equal(rdma_establish(pair.client), 0);
	expect_no_cm_event(pair.server);
}

TEST(a_disconnect_before_the_confirmation_is_not_lost)
{
	struct cm_pair pair = pair_replied(&(struct ibv_qp *){ NULL });

	assert_int_equal(rdma_disconnect(pair.server), 0);
	assert_int_equal(rdma_establish(pair.client), 0);
	expect_cm_event(pair.client, DISCONNECTED);
}

TEST(a_programs_ece_is_carried_and_can_be_refused)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, NULL, 1);
	struct rdma_cm_id *client = resolve(new_id(RDMA_PS_TCP), NULL, port_of(listener));
	struct ibv_ece ece = { .vendor_id = 0x123456, .options = 9 };
	struct ibv_ece seen;

	expect_errno(rdma_set_local_ece(client, &(struct ibv_ece){ 0 }), EINVAL);
	assert_int_equal(rdma_set_local_ece(client, &ece), 0);
	assert_int_equal(rdma_connect(client, &(struct rdma_conn_param){ .qp_num = 5 }), 0);

	struct rdma_cm_id *server = take_request(listener)->id;

	assert_int_equal(rdma_get_remote_ece(server, &seen), 0);
	assert_memory_equal(&seen, &ece, sizeof(ece));
	expect_errno(rdma_get_remote_ece(add_qp(server), &seen), EINVAL);
	assert_int_equal(rdma_reject_ece(server, NULL, 0), 0);
	assert_int_equal(expect_cm_event(client, REJECTED)->status, 35);
}

static const struct {
	const char *name;
	bool by_client;
} sides[] = { { "by the client", true }, { "by the server", false } };

static void post_ten_receives(struct rdma_cm_id *id)
{
	for (int i = 0; i < 10; i++)
		assert_int_equal(rdma_post_recvv(id, NULL, NULL, 0), 0);
}

static void disconnect_with_ten_flushes(struct rdma_cm_id *id)
{
	expect_no_wc(id->recv_cq);
	assert_int_equal(rdma_disconnect(id), 0);
	for (int i = 0; i < 10; i++)
		expect_wc(id->recv_cq, 0, IBV_WC_WR_FLUSH_ERR);
	expect_no_wc(id->recv_cq);
}

TEST_EACH(a_disconnect_flushes_each_receive_and_tells_both_sides, sides)
{
	struct cm_pair pair = cm_pair_open(NULL);
	struct rdma_cm_id *first = row->by_client ? pair.client : pair.server;
	struct rdma_cm_id *second = row->by_client ? pair.server : pair.client;

	post_ten_receives(first);
	post_ten_receives(second);
	disconnect_with_ten_flushes(first);
	assert_int_equal(expect_cm_event(second, DISCONNECTED)->status, 0);
	expect_no_cm_event(first);
	disconnect_with_ten_flushes(second);
	assert_int_equal(expect_cm_event(first, DISCONNECTED)->status, 0);
	assert_int_equal(rdma_disconnect(first), 0);
	expect_cm_event(first, TIMEWAIT_EXIT);
	expect_cm_event(second, TIMEWAIT_EXIT);
	expect_no_cm_event(first);
}

TEST(destroying_an_id_or_its_channel_disconnects)
{
	struct cm_pair one = cm_pair_open(NULL);
	struct cm_pair other = cm_pair_open(NULL);

	destroy(one.client);
	expect_cm_event(one.server, DISCONNECTED);
	destroy(other.server->channel);
	expect_cm_event(other.client, DISCONNECTED);
}

TEST(a_qp_takes_the_ids_srq)
{
	struct cm_pair pair = pair_requested(NULL, NULL);
	struct ibv_srq_init_attr attr = { .attr = { .max_wr = 4, .max_sge = 1 } };

	assert_int_equal(rdma_create_srq(pair.server, NULL, &attr), 0);
	assert_ptr_equal(add_qp(pair.server)->qp->srq, pair.server->srq);
	assert_int_equal(rdma_accept(pair.server, NULL), 0);
	assert_true(expect_cm_event(pair.client, ESTABLISHED)->param.conn.srq);
	pass_message(pair.client, pair.server);
}
