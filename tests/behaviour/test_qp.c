/* Creating and querying QPs, and what each state does with work. */
#include "harness.h"

static const struct {
	const char *name;
	uint32_t send_wr[2]; /* Asked for, then granted. */
	uint32_t recv_wr[2];
	uint32_t inline_bytes;
} grants[] = {
	{ "nothing", { 0, 64 }, { 0, 0 }, 0 },
	{ "the least", { 1, 64 }, { 1, 1 }, 1 },
	{ "powers of two", { 64, 64 }, { 64, 64 }, 512 },
	{ "one more", { 65, 128 }, { 65, 128 }, 513 },
	{ "a lot", { 5000, 8192 }, { 3000, 4096 }, 1024 },
};

TEST_EACH(a_qp_is_granted_what_it_asks_for_rounded_up, grants)
{
	struct ibv_pd *pd = new_pd(new_context());
	struct ibv_qp_init_attr init = minimal_qp(new_cq(pd->context, 1), IBV_QPT_RC);
	struct ibv_qp_init_attr queried;
	struct ibv_qp_attr attr;

	init.cap = (struct ibv_qp_cap){ row->send_wr[0], row->recv_wr[0], 3, 5, row->inline_bytes };

	struct ibv_qp *qp = own(OBJECT_QP, ibv_create_qp(pd, &init));

	assert_int_equal(init.cap.max_send_wr, row->send_wr[1]);
	assert_int_equal(init.cap.max_recv_wr, row->recv_wr[1]);
	assert_true(init.cap.max_send_sge >= 3);
	assert_true(init.cap.max_recv_sge >= 5 || !row->recv_wr[1]);
	assert_in_range(init.cap.max_inline_data, 64, 1024);
	assert_true(init.cap.max_inline_data >= row->inline_bytes);
	assert_int_equal(ibv_query_qp(qp, &attr, IBV_QP_CAP, &queried), 0);
	assert_memory_equal(&attr.cap, &init.cap, sizeof(init.cap));
	assert_memory_equal(&queried.cap, &init.cap, sizeof(init.cap));
}

/* libfabric finds the limit by asking for more until it is refused. */
TEST(too_much_inline_data_is_refused_silently)
{
	struct ibv_pd *pd = new_pd(new_context());
	struct ibv_qp_init_attr init = minimal_qp(new_cq(pd->context, 1), IBV_QPT_RC);

	init.cap.max_inline_data = 1025;
	stderr_capture();

	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	int error = errno;

	assert_int_equal(stderr_release_and_count_lines(), 0);
	assert_null(qp);
	assert_int_equal(error, EINVAL);
}

TEST(a_qp_needs_both_cqs_and_a_transport_that_the_device_has)
{
	struct ibv_pd *pd = new_pd(new_context());
	struct ibv_cq *cq = new_cq(pd->context, 1);
	struct ibv_qp_init_attr no_send_cq = minimal_qp(cq, IBV_QPT_RC);
	struct ibv_qp_init_attr no_recv_cq = minimal_qp(cq, IBV_QPT_RC);
	struct ibv_qp_init_attr raw = minimal_qp(cq, IBV_QPT_RAW_PACKET);

	no_send_cq.send_cq = NULL;
	no_recv_cq.recv_cq = NULL;
	expect_refused(ibv_create_qp(pd, &no_send_cq), EINVAL);
	expect_refused(ibv_create_qp(pd, &no_recv_cq), EINVAL);
	expect_refused(ibv_create_qp(pd, &raw), EOPNOTSUPP);
}

TEST_EACH(a_new_qp_describes_itself, transports)
{
	struct endpoint *endpoint =
		endpoint_create((struct options){ .type = row->type, .signal_all = true });
	struct ibv_qp *qp = endpoint->qp;
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	assert_in_range(qp->qp_num, 2, 0xfffffe);
	assert_int_equal(qp->state, IBV_QPS_RESET);
	assert_ptr_equal(qp->pd, endpoint->pd);
	assert_ptr_equal(qp->qp_context, endpoint);
	assert_int_equal(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init), 0);
	assert_int_equal(attr.qp_state, IBV_QPS_RESET);
	assert_int_equal(init.qp_type, row->type);
	assert_ptr_equal(init.qp_context, endpoint);
	assert_ptr_equal(init.send_cq, endpoint->send_cq);
	assert_ptr_equal(init.recv_cq, endpoint->recv_cq);
	assert_null(init.srq);
	assert_true(init.sq_sig_all);
}

TEST(a_query_returns_what_was_set)
{
	struct pair pair = pair_create((struct options){ 0 });
	struct ibv_qp_attr *set = &pair.a->attr;

	set->retry_cnt = 5;
	set->rnr_retry = 3;
	set->max_rd_atomic = 4;
	set->max_dest_rd_atomic = 8;
	set->ah_attr.grh.sgid_index = 1;

	struct ibv_qp_attr got = query_qp(pair_connect(pair).a->qp);

	assert_int_equal(got.qp_state, IBV_QPS_RTS);
	assert_int_equal(got.port_num, PORT);
	assert_int_equal(got.qp_access_flags, set->qp_access_flags);
	assert_int_equal(got.path_mtu, set->path_mtu);
	assert_int_equal(got.dest_qp_num, set->dest_qp_num);
	assert_int_equal(got.sq_psn, set->sq_psn);
	assert_int_equal(got.rq_psn, set->rq_psn);
	assert_int_equal(got.timeout, set->timeout);
	assert_int_equal(got.retry_cnt, set->retry_cnt);
	assert_int_equal(got.rnr_retry, set->rnr_retry);
	assert_int_equal(got.min_rnr_timer, set->min_rnr_timer);
	assert_int_equal(got.max_rd_atomic, set->max_rd_atomic);
	assert_int_equal(got.max_dest_rd_atomic, set->max_dest_rd_atomic);
	assert_int_equal(got.ah_attr.grh.sgid_index, 1);
	assert_memory_equal(&got.ah_attr.grh.dgid, &set->ah_attr.grh.dgid, sizeof(union ibv_gid));
	assert_int_equal(query_qp(endpoint_open((struct options){ .type = IBV_QPT_UD })->qp).qkey,
			 QKEY);
}

TEST_EACH(receives_are_accepted_from_init_and_sends_from_rts, transports)
{
	struct pair pair = pair_create((struct options){ .type = row->type });
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_SEND, 1, SMALL_BYTES);
	struct ibv_recv_wr *recv = new_recv(pair.b, 2, KIB);

	expect_recv_refused(pair.b, recv, EINVAL);
	endpoint_bring_up(pair.b, IBV_QPS_INIT);
	post_recv(pair.b, recv);
	endpoint_bring_up(pair.b, IBV_QPS_RTR);
	for (enum ibv_qp_state next = IBV_QPS_INIT; next <= IBV_QPS_RTS; next++) {
		expect_send_refused(pair.a, wr, EINVAL);
		endpoint_bring_up(pair.a, next);
	}
	perform(pair.a, wr);
	expect_success(pair.b->recv_cq, 2);
	expect_no_wc(pair.a->send_cq);
}

TEST(a_responder_in_rtr_serves_every_operation)
{
	struct pair pair = pair_create((struct options){ 0 });

	endpoint_bring_up(pair.b, IBV_QPS_RTR);
	endpoint_bring_up(pair.a, IBV_QPS_RTS);
	for (size_t i = 0; i < COUNT_OF(transfers); i++)
		expect_transfer(pair, transfers[i].opcode, KIB);
	expect_state(pair.b, IBV_QPS_RTR);
}

TEST_EACH(err_flushes_what_is_posted_before_and_after, transports)
{
	struct endpoint *endpoint = endpoint_open((struct options){ .type = row->type });
	struct ibv_send_wr *wr = new_send(endpoint, IBV_WR_SEND, 7, SMALL_BYTES);

	post_recvs(endpoint, 3);
	endpoint_move(endpoint, IBV_QPS_ERR);
	post_recv(endpoint, new_recv(endpoint, 3, KIB));
	expect_wcs(endpoint->recv_cq, 0, 4, IBV_WC_WR_FLUSH_ERR);
	wr->send_flags = 0;
	expect_outcome(endpoint, wr, IBV_WC_WR_FLUSH_ERR);
	expect_no_event(endpoint->context);
}

TEST(err_flushes_waiting_sends_even_if_unsignalled)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *list = new_send_list(pair.a, IBV_WR_SEND, 3);

	list[1].send_flags = 0;
	post_send(pair.a, list);
	endpoint_move(pair.a, IBV_QPS_ERR);
	expect_wcs(pair.a->send_cq, 0, 3, IBV_WC_WR_FLUSH_ERR);
}

TEST(err_flushes_receives_posted_in_init)
{
	struct endpoint *endpoint = endpoint_create((struct options){ 0 });

	endpoint_bring_up(endpoint, IBV_QPS_INIT);
	post_recvs(endpoint, 2);
	endpoint_move(endpoint, IBV_QPS_ERR);
	expect_wcs(endpoint->recv_cq, 0, 2, IBV_WC_WR_FLUSH_ERR);
}

TEST(reset_discards_both_queues_without_completions)
{
	struct pair pair = rc_pair();

	for (int life = 0; life < 2; life++) {
		post_sends(pair.a, IBV_WR_SEND, pair.a->granted.max_send_wr);
		post_recvs(pair.a, pair.a->granted.max_recv_wr);
		pair_reconnect(pair);
	}
	expect_traffic(pair);
	expect_traffic((struct pair){ pair.b, pair.a });
}

TEST(a_reset_qp_can_be_connected_to_another_peer)
{
	struct pair pair = rc_pair();

	expect_traffic(pair);
	expect_traffic(pair_reconnect(pair_of(pair.a, endpoint_create((struct options){ 0 }))));
	expect_unharmed(pair.b);
}

TEST(rights_withdrawn_in_rts_hold_for_the_next_request)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_RDMA_WRITE, 1, SMALL_BYTES);

	perform(pair.a, wr);
	pair.b->attr.qp_access_flags = 0;
	assert_int_equal(endpoint_modify(pair.b, IBV_QPS_RTS, IBV_QP_ACCESS_FLAGS), 0);
	expect_outcome(pair.a, wr, IBV_WC_REM_INV_REQ_ERR);
}

static void drain_and_notify(struct endpoint *endpoint)
{
	endpoint->attr.en_sqd_async_notify = 1;
	assert_int_equal(endpoint_modify(endpoint, IBV_QPS_SQD, IBV_QP_EN_SQD_ASYNC_NOTIFY), 0);
}

TEST_EACH(sqd_holds_new_sends_and_still_receives, transports)
{
	struct pair pair = pair_open((struct options){ .type = row->type });

	drain_and_notify(pair.a);
	expect_qp_event(pair.a, IBV_EVENT_SQ_DRAINED);
	expect_traffic((struct pair){ pair.b, pair.a });
	post_recvs(pair.b, 3);
	post_sends(pair.a, IBV_WR_SEND, 3);
	expect_no_wc(pair.b->recv_cq);
	expect_no_wc(pair.a->send_cq);

	endpoint_move(pair.a, IBV_QPS_RTS);
	expect_wcs(pair.b->recv_cq, 0, 3, IBV_WC_SUCCESS);
	expect_wcs(pair.a->send_cq, 0, 3, IBV_WC_SUCCESS);
	expect_unharmed(pair.a);
}

TEST(sqd_raises_no_event_unless_asked)
{
	struct pair pair = rc_pair();

	endpoint_move(pair.a, IBV_QPS_SQD);
	expect_state(pair.a, IBV_QPS_SQD);
	expect_no_event(pair.a->context);
}

TEST(sqd_finishes_the_send_that_is_being_retried)
{
	struct pair pair = rc_pair();

	post_sends(pair.a, IBV_WR_SEND, 1);
	expect_no_wc(pair.a->send_cq);
	drain_and_notify(pair.a);
	post_send(pair.a, new_send(pair.a, IBV_WR_SEND, 1, SMALL_BYTES));
	expect_no_event(pair.a->context);
	assert_true(query_qp(pair.a->qp).sq_draining);

	post_recvs(pair.b, 2);
	expect_qp_event(pair.a, IBV_EVENT_SQ_DRAINED);
	assert_false(query_qp(pair.a->qp).sq_draining);
	expect_success(pair.a->send_cq, 0);
	expect_no_wc(pair.a->send_cq);
	endpoint_move(pair.a, IBV_QPS_RTS);
	expect_success(pair.a->send_cq, 1);
}

TEST(held_sends_are_flushed_by_the_move_from_sqd_to_err)
{
	struct pair pair = rc_pair();

	fill(pair.a->buffer, SMALL_BYTES);
	endpoint_move(pair.a, IBV_QPS_SQD);
	post_sends(pair.a, IBV_WR_RDMA_WRITE, 3);
	endpoint_move(pair.a, IBV_QPS_ERR);
	expect_wcs(pair.a->send_cq, 0, 3, IBV_WC_WR_FLUSH_ERR);
	assert_true(all_zero(pair.b->buffer, SMALL_BYTES));
}

TEST(a_retry_count_changed_in_sqd_holds_afterwards)
{
	struct pair pair = rc_pair();

	drain_and_notify(pair.a);
	expect_qp_event(pair.a, IBV_EVENT_SQ_DRAINED);
	pair.a->attr.rnr_retry = 0;
	assert_int_equal(endpoint_modify(pair.a, IBV_QPS_SQD, IBV_QP_RNR_RETRY), 0);
	endpoint_move(pair.a, IBV_QPS_RTS);
	expect_outcome(pair.a, new_send(pair.a, IBV_WR_SEND, 1, 0), IBV_WC_RNR_RETRY_EXC_ERR);
}
