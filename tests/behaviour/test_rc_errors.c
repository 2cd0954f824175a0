/* Faults on a reliable connection: the status on each side, the event and the flush. */
#include "harness.h"

#define REGION_BYTES (4 * KIB)

/* The ids of the receives that the responder holds while the fault happens. */
enum {
	FIRST_RECV,
	SECOND_RECV
};

/* Returns an unsignalled request, since a failure must be reported regardless. */
static struct ibv_send_wr *doomed(struct pair pair, enum ibv_wr_opcode opcode, uint32_t bytes)
{
	struct ibv_send_wr *wr = new_send(pair.a, opcode, 10, bytes);

	fill(pair.a->buffer, bytes);
	wr->send_flags = 0;
	if (is_atomic(opcode)) {
		/* So that either atomic would change the zeroed target. */
		wr->wr.atomic.compare_add = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
		wr->wr.atomic.swap = 1;
	}
	return wr;
}

/* The request fails with @status, and the WRITE and receive queued around it are flushed. */
static void expect_requester_fails(struct pair pair, struct ibv_send_wr *wr,
				   enum ibv_wc_status status)
{
	const size_t aside = BUFFER_BYTES / 2;

	wr->next = new_send(pair.a, IBV_WR_RDMA_WRITE, wr->wr_id + 1, 0);
	wr->next->sg_list[0] = sge_in(pair.a->mr, aside, SMALL_BYTES);
	wr->next->send_flags = 0;
	aim_at(wr->next, pair.b->mr, aside);
	fill(pair.a->buffer + aside, SMALL_BYTES);
	post_recvs(pair.a, 1);

	expect_outcome(pair.a, wr, status);
	expect_wc(pair.a->send_cq, wr->wr_id + 1, IBV_WC_WR_FLUSH_ERR);
	expect_wc(pair.a->recv_cq, 0, IBV_WC_WR_FLUSH_ERR);
	expect_state(pair.a, IBV_QPS_ERR);
	assert_true(all_zero(pair.b->buffer + aside, SMALL_BYTES));
}

static void expect_responder_event(struct pair pair, enum ibv_event_type type)
{
	expect_qp_event(pair.b, type);
	expect_wcs(pair.b->recv_cq, FIRST_RECV, SECOND_RECV + 1, IBV_WC_WR_FLUSH_ERR);
	expect_state(pair.b, IBV_QPS_ERR);
	expect_no_event(pair.b->context);
}

static void expect_responder_status(struct pair pair, enum ibv_wc_status status)
{
	assert_int_equal(expect_wc(pair.b->recv_cq, FIRST_RECV, status).qp_num, pair.b->qp->qp_num);
	expect_wc(pair.b->recv_cq, SECOND_RECV, IBV_WC_WR_FLUSH_ERR);
	expect_state(pair.b, IBV_QPS_ERR);
	expect_no_event(pair.b->context);
}

static struct pair connect_with_receives(struct pair pair)
{
	pair_connect(pair);
	post_recv(pair.b, new_recv(pair.b, FIRST_RECV, REGION_BYTES));
	post_recv(pair.b, new_recv(pair.b, SECOND_RECV, REGION_BYTES));
	return pair;
}

static struct pair unconnected_pair(void)
{
	return pair_create((struct options){ 0 });
}

/* Ways in which a key can fail to cover SMALL_BYTES at an address. */
enum flaw {
	WRONG_TAG,
	UNKNOWN_INDEX,
	DEREGISTERED,
	OTHER_PD,
	BEFORE,
	ACROSS_END,
	WRAPPING
};

static const struct {
	const char *name;
	enum flaw flaw;
} flaws[] = {
	{ "wrong tag", WRONG_TAG },
	{ "unknown index", UNKNOWN_INDEX },
	{ "deregistered", DEREGISTERED },
	{ "another PD", OTHER_PD },
	{ "before the start", BEFORE },
	{ "across the end", ACROSS_END },
	{ "wrapping the address space", WRAPPING },
};

/* The region lies inside the endpoint's buffer, where a stray access would show. */
static struct ibv_sge flawed_sge(const struct endpoint *endpoint, enum flaw flaw)
{
	struct ibv_pd *pd = flaw == OTHER_PD ? new_pd(endpoint->context) : endpoint->pd;
	struct ibv_mr *mr = new_mr(pd, endpoint->buffer + KIB, KIB - 1, ACCESS_ALL);
	struct ibv_sge sge = sge_in(mr, 0, SMALL_BYTES);

	switch (flaw) {
	case WRONG_TAG:
		sge.lkey = ibv_inc_rkey(sge.lkey);
		break;
	case UNKNOWN_INDEX:
		sge.lkey ^= 0xfff00000;
		break;
	case DEREGISTERED:
		assert_int_equal(destroy(mr), 0);
		break;
	case OTHER_PD:
		break;
	case BEFORE:
		sge.addr -= SMALL_BYTES;
		break;
	case ACROSS_END:
		sge.addr += KIB - SMALL_BYTES;
		break;
	case WRAPPING:
		sge.addr = 0 - (uint64_t)SMALL_BYTES;
		break;
	}
	return sge;
}

static void expect_access_violation(struct pair pair, enum ibv_wr_opcode opcode, struct ibv_sge to)
{
	struct ibv_send_wr *wr = doomed(pair, opcode, to.length);

	aim(wr, to.addr, to.lkey);
	expect_requester_fails(pair, wr, IBV_WC_REM_ACCESS_ERR);
	if (takes_receive(opcode))
		expect_responder_status(pair, IBV_WC_LOC_ACCESS_ERR);
	else
		expect_responder_event(pair, IBV_EVENT_QP_ACCESS_ERR);
	assert_true(all_zero(pair.b->buffer, REGION_BYTES));
}

TEST_EACH(a_bad_remote_key_is_an_access_error_on_both_sides, flaws)
{
	for (size_t i = 0; i < COUNT_OF(operations); i++) {
		if (is_send(operations[i].opcode))
			continue;

		struct pair pair = connect_with_receives(unconnected_pair());

		expect_access_violation(pair, operations[i].opcode, flawed_sge(pair.b, row->flaw));
	}
}

TEST_EACH(a_region_without_the_right_is_an_access_error, one_sided_operations)
{
	struct pair pair = connect_with_receives(unconnected_pair());
	struct ibv_mr *mr = new_mr(pair.b->pd, pair.b->buffer, REGION_BYTES,
				   ACCESS_ALL & ~remote_right(row->opcode));

	expect_access_violation(pair, row->opcode, sge_in(mr, 0, SMALL_BYTES));
}

TEST(a_long_write_that_would_overrun_its_region_writes_nothing)
{
	struct pair pair = connect_with_receives(unconnected_pair());
	struct ibv_mr *mr = new_mr(pair.b->pd, pair.b->buffer, REGION_BYTES - 1, ACCESS_ALL);

	expect_access_violation(pair, IBV_WR_RDMA_WRITE, sge_in(mr, 0, REGION_BYTES));
}

TEST_EACH(one_right_on_the_qp_and_the_region_is_enough, one_sided_operations)
{
	struct pair pair = unconnected_pair();
	struct ibv_send_wr *wr = new_send(pair.a, row->opcode, 1, SMALL_BYTES);
	unsigned int access = IBV_ACCESS_LOCAL_WRITE | remote_right(row->opcode);

	pair.a->attr.qp_access_flags = 0;
	pair.b->attr.qp_access_flags = access;
	aim_at(wr, new_mr(pair.b->pd, pair.b->buffer, SMALL_BYTES, access), 0);
	perform(pair_connect(pair).a, wr);
}

static const struct {
	const char *name;
	enum ibv_wr_opcode opcode;
	uint32_t bytes;
} forbidden[] = {
	{ "WRITE", IBV_WR_RDMA_WRITE, SMALL_BYTES },
	{ "empty WRITE", IBV_WR_RDMA_WRITE, 0 },
	{ "WRITE with immediate", IBV_WR_RDMA_WRITE_WITH_IMM, SMALL_BYTES },
	{ "READ", IBV_WR_RDMA_READ, SMALL_BYTES },
	{ "empty READ", IBV_WR_RDMA_READ, 0 },
	{ "compare and swap", IBV_WR_ATOMIC_CMP_AND_SWP, SMALL_BYTES },
	{ "fetch and add", IBV_WR_ATOMIC_FETCH_AND_ADD, SMALL_BYTES },
};

static void expect_invalid_request(struct pair pair, struct ibv_send_wr *wr,
				   enum ibv_event_type event)
{
	expect_requester_fails(connect_with_receives(pair), wr, IBV_WC_REM_INV_REQ_ERR);
	expect_responder_event(pair, event);
	assert_true(all_zero(pair.b->buffer, REGION_BYTES));
}

TEST_EACH(an_operation_that_the_qp_forbids_is_an_invalid_request, forbidden)
{
	struct pair pair = unconnected_pair();

	pair.b->attr.qp_access_flags &= ~remote_right(row->opcode);
	expect_invalid_request(pair, doomed(pair, row->opcode, row->bytes), IBV_EVENT_QP_REQ_ERR);
}

static const struct operation fetching_operations[] = {
	{ "READ", IBV_WR_RDMA_READ },
	{ "atomic", IBV_WR_ATOMIC_FETCH_AND_ADD },
};

TEST_EACH(a_responder_with_no_read_resources_refuses, fetching_operations)
{
	struct pair pair = unconnected_pair();

	pair.b->attr.max_dest_rd_atomic = 0;
	expect_invalid_request(pair, doomed(pair, row->opcode, SMALL_BYTES),
			       IBV_EVENT_QP_ACCESS_ERR);
}

TEST(a_misaligned_atomic_is_an_invalid_request)
{
	for (size_t offset = 1; offset < SMALL_BYTES; offset *= 2) {
		struct pair pair = unconnected_pair();
		struct ibv_send_wr *wr = doomed(pair, IBV_WR_ATOMIC_FETCH_AND_ADD, SMALL_BYTES);

		aim_at(wr, pair.b->mr, offset);
		expect_invalid_request(pair, wr, IBV_EVENT_QP_ACCESS_ERR);
	}
}

static const struct {
	const char *name;
	uint32_t room;
} small_receives[] = { { "no room", 0 }, { "16 bytes", 16 }, { "5000 bytes", 5000 } };

TEST_EACH(a_send_longer_than_its_receive_fails_on_both_sides, small_receives)
{
	struct pair pair = rc_pair();

	post_recv(pair.b, new_recv(pair.b, FIRST_RECV, row->room));
	post_recv(pair.b, new_recv(pair.b, SECOND_RECV, 2 * REGION_BYTES));
	expect_requester_fails(pair, doomed(pair, IBV_WR_SEND, row->room + 1),
			       IBV_WC_REM_INV_REQ_ERR);
	expect_responder_status(pair, IBV_WC_LOC_LEN_ERR);
	assert_true(all_zero(pair.b->buffer + row->room, REGION_BYTES));
}

static void expect_bad_receive(struct pair pair, struct ibv_sge sge)
{
	struct ibv_recv_wr *recv = new_recv(pair.b, FIRST_RECV, 0);

	recv->sg_list[0] = sge;
	recv->next = new_recv(pair.b, SECOND_RECV, REGION_BYTES);
	post_recv(pair.b, recv);
	expect_requester_fails(pair, doomed(pair, IBV_WR_SEND, SMALL_BYTES), IBV_WC_REM_OP_ERR);
	expect_responder_status(pair, IBV_WC_LOC_PROT_ERR);
	assert_true(all_zero(pair.b->buffer, REGION_BYTES));
}

TEST_EACH(a_bad_key_in_a_receive_is_an_operational_error, flaws)
{
	struct pair pair = rc_pair();

	expect_bad_receive(pair, flawed_sge(pair.b, row->flaw));
}

TEST(a_receive_needs_the_local_write_right)
{
	struct pair pair = rc_pair();

	expect_bad_receive(pair, sge_in(new_mr(pair.b->pd, pair.b->buffer, KIB, 0), 0, KIB));
}

TEST_EACH(a_bad_local_key_fails_only_the_requester, flaws)
{
	for (size_t i = 0; i < COUNT_OF(operations); i++) {
		struct pair pair = connect_with_receives(unconnected_pair());
		struct ibv_send_wr *wr = doomed(pair, operations[i].opcode, SMALL_BYTES);

		wr->sg_list[0] = flawed_sge(pair.a, row->flaw);
		expect_requester_fails(pair, wr, IBV_WC_LOC_PROT_ERR);
		expect_unharmed(pair.b);
	}
}

TEST_EACH(fetched_data_needs_the_local_write_right, fetching_operations)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = new_send(pair.a, row->opcode, 1, SMALL_BYTES);

	fill(pair.b->buffer, SMALL_BYTES);
	wr->sg_list[0].lkey = new_mr(pair.a->pd, pair.a->buffer, KIB, 0)->lkey;
	expect_outcome(pair.a, wr, IBV_WC_LOC_PROT_ERR);
	assert_true(all_zero(pair.a->buffer, SMALL_BYTES));
	expect_unharmed(pair.b);
}

TEST(a_message_above_the_port_maximum_fails_only_the_requester)
{
	struct pair pair = connect_with_receives(unconnected_pair());
	uint32_t half = query_port(pair.a->context).max_msg_sz / 2 + 1;
	struct ibv_send_wr *wr = doomed(pair, IBV_WR_SEND, 0);

	wr->sg_list[0] = sge_in(new_mr(pair.a->pd, new_pages(half), half, 0), 0, half);
	wr->sg_list[1] = wr->sg_list[0];
	wr->num_sge = 2;
	expect_requester_fails(pair, wr, IBV_WC_LOC_LEN_ERR);
	expect_unharmed(pair.b);
}

static const struct mtu_mismatch {
	const char *name;
	enum ibv_mtu requester;
	enum ibv_mtu responder;
} mtu_mismatches[] = {
	{ "larger at the requester", IBV_MTU_1024, IBV_MTU_256 },
	{ "larger at the responder", IBV_MTU_256, IBV_MTU_1024 },
};

#define ABOVE_SMALLER_MTU 257

static struct pair mismatched_pair(const struct mtu_mismatch *mismatch)
{
	struct pair pair = unconnected_pair();

	pair.a->attr.path_mtu = mismatch->requester;
	pair.b->attr.path_mtu = mismatch->responder;
	return pair;
}

TEST_EACH(unequal_mtus_go_unnoticed_by_a_message_that_fits_both, mtu_mismatches)
{
	struct pair pair = connect_with_receives(mismatched_pair(row));

	perform(pair.a, new_send(pair.a, IBV_WR_SEND, 1, ABOVE_SMALLER_MTU - 1));
	perform(pair.a, new_send(pair.a, IBV_WR_RDMA_READ, 2, ABOVE_SMALLER_MTU - 1));
}

TEST_EACH(unequal_mtus_make_a_longer_send_invalid, mtu_mismatches)
{
	struct pair pair = connect_with_receives(mismatched_pair(row));

	expect_requester_fails(pair, doomed(pair, IBV_WR_SEND, ABOVE_SMALLER_MTU),
			       IBV_WC_REM_INV_REQ_ERR);
	expect_responder_status(pair, IBV_WC_REM_INV_REQ_ERR);
}

TEST_EACH(unequal_mtus_make_a_longer_write_invalid, mtu_mismatches)
{
	struct pair pair = mismatched_pair(row);

	expect_invalid_request(pair, doomed(pair, IBV_WR_RDMA_WRITE, ABOVE_SMALLER_MTU),
			       IBV_EVENT_QP_ACCESS_ERR);
}

TEST_EACH(unequal_mtus_make_a_longer_read_fail_at_the_requester, mtu_mismatches)
{
	struct pair pair = connect_with_receives(mismatched_pair(row));

	expect_outcome(pair.a, doomed(pair, IBV_WR_RDMA_READ, ABOVE_SMALLER_MTU),
		       IBV_WC_LOC_LEN_ERR);
	expect_state(pair.a, IBV_QPS_ERR);
	expect_unharmed(pair.b);
}

TEST(requests_before_the_failed_one_take_effect)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *good = new_send(pair.a, IBV_WR_RDMA_WRITE, 1, KIB);

	good->next = doomed(pair, IBV_WR_RDMA_WRITE, KIB);
	aim(good->next, 0, 0);
	perform(pair.a, good);
	expect_wc(pair.a->send_cq, good->next->wr_id, IBV_WC_REM_ACCESS_ERR);
	assert_memory_equal(pair.b->buffer, pair.a->buffer, KIB);
}

TEST(a_failed_responder_flushes_its_own_waiting_sends)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = doomed(pair, IBV_WR_RDMA_WRITE, SMALL_BYTES);

	post_sends(pair.b, IBV_WR_SEND, 3);
	aim(wr, 0, 0);
	expect_outcome(pair.a, wr, IBV_WC_REM_ACCESS_ERR);
	expect_wcs(pair.b->send_cq, 0, 3, IBV_WC_WR_FLUSH_ERR);
}

TEST(a_failed_connection_spares_its_neighbours_and_can_be_made_again)
{
	struct pair pair = connect_with_receives(unconnected_pair());
	struct pair neighbour = pair_beside(pair.b);

	expect_access_violation(pair, IBV_WR_RDMA_WRITE, flawed_sge(pair.b, WRONG_TAG));
	expect_traffic(neighbour);
	expect_traffic(pair_reconnect(pair));
}
