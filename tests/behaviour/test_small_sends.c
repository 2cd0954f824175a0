/*
 * SENDs whose payload may ride beside the completion, to be copied out by the poll. A program must
 * get the same bytes either way, and get them before anything else can depend on them.
 */
#include "harness.h"

struct size {
	const char *name;
	uint32_t bytes;
};

static const struct size sizes[] = {
	{ "0 bytes", 0 },	{ "1 byte", 1 },	{ "16 bytes", 16 }, { "17 bytes", 17 },
	{ "32 bytes", 32 },	{ "33 bytes", 33 },	{ "64 bytes", 64 }, { "65 bytes", 65 },
	{ "4096 bytes", 4096 }, { "4097 bytes", 4097 },
};

/* Those at which a SEND must be in memory, unpolled, before later one-sided work runs. */
static const struct size ordered_sizes[] = {
	{ "65 bytes", 65 },
	{ "4096 bytes", 4096 },
	{ "4097 bytes", 4097 },
};

/* Returns a SEND of fresh data, with the receive for it posted at the start of b's buffer. */
static struct ibv_send_wr *prepare_send(struct pair pair, uint32_t bytes)
{
	fill(pair.a->buffer, bytes);
	post_recv(pair.b, new_recv(pair.b, 0, bytes));
	return new_send(pair.a, IBV_WR_SEND, 0, bytes);
}

TEST_EACH(every_kind_of_receiver_gets_the_same_bytes, sizes)
{
	for (size_t i = 0; i < 2 * COUNT_OF(transports); i++) {
		struct options options = { .type = transports[i / 2].type, .with_srq = i % 2 };

		if (options.type == IBV_QPT_UC && options.with_srq)
			continue;

		struct pair pair = pair_open(options);

		if (options.type == IBV_QPT_UD && row->bytes > port_mtu_bytes(pair.a->context))
			continue;
		expect_transfer(pair, IBV_WR_SEND, row->bytes);
		expect_transfer(pair, IBV_WR_SEND_WITH_IMM, row->bytes);
	}
}

TEST_EACH(the_payload_is_scattered_through_the_keys_of_its_receive, sizes)
{
	const uint64_t iova = 0x5500000000;
	const uint32_t head = row->bytes / 2;
	const uint32_t tail = row->bytes - head;
	struct pair pair = rc_pair();
	uint8_t *elsewhere = new_pages(BUFFER_BYTES);
	struct ibv_mr *mr = own(
		OBJECT_MR, ibv_reg_mr_iova(pair.b->pd, elsewhere, BUFFER_BYTES, iova, ACCESS_ALL));
	struct ibv_recv_wr *recv = new_recv(pair.b, 0, head);

	fill(pair.a->buffer, row->bytes);
	recv->sg_list[1] = (struct ibv_sge){ iova + 1, 2 * tail, mr->lkey };
	recv->num_sge = 2;
	post_recv(pair.b, recv);
	perform(pair.a, new_send(pair.a, IBV_WR_SEND, 0, row->bytes));
	assert_int_equal(expect_success(pair.b->recv_cq, 0).byte_len, row->bytes);
	assert_memory_equal(pair.b->buffer, pair.a->buffer, head);
	assert_memory_equal(elsewhere + 1, pair.a->buffer + head, tail);
	assert_int_equal(pair.b->buffer[head] | elsewhere[0] | elsewhere[1 + tail], 0);
}

TEST_EACH(the_source_may_change_once_the_send_has_completed, sizes)
{
	struct pair pair = rc_pair();
	uint8_t *sent = new_pages(BUFFER_BYTES);

	perform(pair.a, prepare_send(pair, row->bytes));
	memcpy(sent, pair.a->buffer, row->bytes);
	fill(pair.a->buffer, row->bytes);
	assert_int_equal(destroy(pair.a->qp), 0);
	expect_success(pair.b->recv_cq, 0);
	assert_memory_equal(pair.b->buffer, sent, row->bytes);
}

TEST_EACH(an_unpolled_send_is_placed_before_its_region_goes_and_not_after, sizes)
{
	struct pair pair = rc_pair();

	perform(pair.a, prepare_send(pair, row->bytes));
	assert_int_equal(destroy(pair.b->mr), 0);
	assert_memory_equal(pair.b->buffer, pair.a->buffer, row->bytes);
	memset(pair.b->buffer, 0, row->bytes);
	assert_int_equal(expect_success(pair.b->recv_cq, 0).byte_len, row->bytes);
	assert_true(all_zero(pair.b->buffer, row->bytes));
}

TEST_EACH(an_unpolled_send_is_placed_before_its_qp_is_destroyed, sizes)
{
	struct pair pair = rc_pair();

	perform(pair.a, prepare_send(pair, row->bytes));
	assert_int_equal(destroy(pair.b->qp), 0);
	assert_memory_equal(pair.b->buffer, pair.a->buffer, row->bytes);
}

TEST_EACH(an_unpolled_send_is_placed_before_its_qp_is_reset, sizes)
{
	struct pair pair = rc_pair();

	perform(pair.a, prepare_send(pair, row->bytes));
	endpoint_move(pair.b, IBV_QPS_RESET);
	assert_memory_equal(pair.b->buffer, pair.a->buffer, row->bytes);
}

TEST_EACH(an_unpolled_send_survives_a_resize_of_its_cq, sizes)
{
	struct pair pair = rc_pair();

	perform(pair.a, prepare_send(pair, row->bytes));
	assert_int_equal(ibv_resize_cq(pair.b->recv_cq, 4 * pair.b->recv_cq->cqe), 0);
	assert_int_equal(expect_success(pair.b->recv_cq, 0).byte_len, row->bytes);
	assert_memory_equal(pair.b->buffer, pair.a->buffer, row->bytes);
}

TEST_EACH(a_later_send_overwrites_an_unpolled_one_in_the_same_buffer, sizes)
{
	struct pair pair = rc_pair();

	perform(pair.a, prepare_send(pair, 100));
	perform(pair.a, prepare_send(pair, row->bytes));
	expect_success(pair.b->recv_cq, 0);
	expect_success(pair.b->recv_cq, 0);
	assert_memory_equal(pair.b->buffer, pair.a->buffer, row->bytes);
}

/* The follower's own data lies after that of the SEND in a's buffer. */
static void follow_send_with(struct pair pair, uint32_t bytes, enum ibv_wr_opcode opcode)
{
	struct ibv_send_wr *wr = prepare_send(pair, bytes);

	wr->next = new_send(pair.a, opcode, 1, 0);
	wr->next->sg_list[0] = sge_in(pair.a->mr, bytes, is_atomic(opcode) ? SMALL_BYTES : bytes);
	post_send(pair.a, wr);
	expect_wcs(pair.a->send_cq, 0, 2, IBV_WC_SUCCESS);
}

TEST_EACH(a_read_sees_the_unpolled_send_before_it, ordered_sizes)
{
	struct pair pair = rc_pair();

	follow_send_with(pair, row->bytes, IBV_WR_RDMA_READ);
	assert_memory_equal(pair.a->buffer + row->bytes, pair.a->buffer, row->bytes);
}

TEST_EACH(an_atomic_sees_the_unpolled_send_before_it, ordered_sizes)
{
	struct pair pair = rc_pair();

	follow_send_with(pair, row->bytes, IBV_WR_ATOMIC_FETCH_AND_ADD);
	assert_memory_equal(pair.a->buffer + row->bytes, pair.a->buffer, SMALL_BYTES);
}

TEST_EACH(a_write_overwrites_the_unpolled_send_before_it, ordered_sizes)
{
	struct pair pair = rc_pair();

	fill(pair.a->buffer + row->bytes, row->bytes);
	follow_send_with(pair, row->bytes, IBV_WR_RDMA_WRITE);
	expect_success(pair.b->recv_cq, 0);
	assert_memory_equal(pair.b->buffer, pair.a->buffer + row->bytes, row->bytes);
}

/* More data than any room that a carrier keeps beside a CQ. */
TEST(many_unpolled_sends_all_keep_their_data)
{
	const uint32_t count = 250;
	const uint32_t bytes = 4096;
	struct pair pair = pair_open((struct options){ .cap.max_recv_wr = count });

	fill(pair.a->buffer, BUFFER_BYTES);
	for (size_t id = 0; id < count; id++) {
		struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_SEND, id, bytes);
		struct ibv_recv_wr *recv = new_recv(pair.b, id, bytes);

		wr->sg_list[0].addr += id * bytes;
		recv->sg_list[0].addr += id * bytes;
		post_recv(pair.b, recv);
		perform(pair.a, wr);
	}
	expect_wcs(pair.b->recv_cq, 0, count, IBV_WC_SUCCESS);
	assert_int_equal(memcmp(pair.b->buffer, pair.a->buffer, (size_t)count * bytes), 0);
}
