/* What a post accepts: queue depths, selective signalling, inline data and scatter-gather lists. */
#include "harness.h"

#define OPCODE_UNKNOWN ((enum ibv_wr_opcode)0x7f)

TEST_EACH(a_send_slot_is_freed_only_by_polling, transports)
{
	struct pair pair = pair_open((struct options){ .type = row->type, .cap.max_send_wr = 1 });
	uint32_t depth = pair.a->granted.max_send_wr;
	struct ibv_send_wr *extra = new_send(pair.a, IBV_WR_SEND, depth, SMALL_BYTES);

	post_recvs(pair.b, depth + 1);
	post_sends(pair.a, IBV_WR_SEND, depth);
	expect_wcs(pair.b->recv_cq, 0, depth, IBV_WC_SUCCESS);
	expect_send_refused(pair.a, extra, ENOMEM);

	expect_success(pair.a->send_cq, 0);
	post_send(pair.a, extra);
	expect_send_refused(pair.a, extra, ENOMEM);
	expect_wcs(pair.a->send_cq, 1, depth + 1, IBV_WC_SUCCESS);
}

/* Fills the send queue with WRITEs, of which only the one at @signalled asks for a completion. */
static void fill_send_queue(const struct endpoint *endpoint, uint32_t signalled)
{
	uint32_t depth = endpoint->granted.max_send_wr;
	struct ibv_send_wr *list = new_send_list(endpoint, IBV_WR_RDMA_WRITE, depth);

	for (uint32_t id = 0; id < depth; id++)
		list[id].send_flags = id == signalled ? IBV_SEND_SIGNALED : 0;
	post_send(endpoint, list);
}

TEST(one_completion_frees_the_unsignalled_slots_before_it_and_no_others)
{
	const uint32_t signalled = 9;
	struct pair pair = rc_pair();
	struct ibv_send_wr *extra = new_send(pair.a, IBV_WR_RDMA_WRITE, 0, SMALL_BYTES);

	fill_send_queue(pair.a, signalled);
	expect_send_refused(pair.a, extra, ENOMEM);
	expect_success(pair.a->send_cq, signalled);
	post_sends(pair.a, IBV_WR_RDMA_WRITE, signalled + 1);
	expect_send_refused(pair.a, extra, ENOMEM);
	expect_wcs(pair.a->send_cq, 0, signalled + 1, IBV_WC_SUCCESS);
}

TEST(a_queue_of_only_unsignalled_requests_stays_full)
{
	struct pair pair = rc_pair();

	fill_send_queue(pair.a, UINT32_MAX);
	expect_no_wc(pair.a->send_cq);
	expect_send_refused(pair.a, new_send(pair.a, IBV_WR_RDMA_WRITE, 0, 0), ENOMEM);
}

TEST(one_signal_for_each_lap_keeps_a_queue_going)
{
	struct pair pair = pair_open((struct options){ .cqe = 1 });
	uint32_t last = pair.a->granted.max_send_wr - 1;

	for (int lap = 0; lap < 20; lap++) {
		fill_send_queue(pair.a, last);
		expect_success(pair.a->send_cq, last);
	}
	expect_unharmed(pair.a);
}

static const struct {
	const char *name;
	bool with_srq;
} receive_queues[] = { { "of a QP", false }, { "shared", true } };

TEST_EACH(a_receive_slot_is_freed_only_by_polling, receive_queues)
{
	const uint32_t depth = 4;
	struct pair pair =
		pair_open((struct options){ .with_srq = row->with_srq, .cap.max_recv_wr = depth });
	struct ibv_recv_wr *extra = new_recv(pair.b, depth, SMALL_BYTES);

	deliver_many(pair, depth);
	expect_recv_refused(pair.b, extra, ENOMEM);
	expect_success(pair.b->recv_cq, 0);
	post_recv(pair.b, extra);
	expect_recv_refused(pair.b, extra, ENOMEM);
}

TEST_EACH(a_list_of_receives_is_posted_up_to_the_one_with_too_many_sges, receive_queues)
{
	struct pair pair = pair_open((struct options){ .with_srq = row->with_srq });
	struct endpoint *b = pair.b;
	struct ibv_recv_wr *list = new_recv(b, 0, SMALL_BYTES);
	struct ibv_recv_wr *bad = NULL;

	list->next = new_recv(b, 10, SMALL_BYTES);
	list->next->num_sge = 1 + (b->srq ? b->srq_granted.max_sge : b->granted.max_recv_sge);
	list->next->next = new_recv(b, 11, SMALL_BYTES);
	assert_int_equal(b->srq ? ibv_post_srq_recv(b->srq, list, &bad)
				: ibv_post_recv(b->qp, list, &bad),
			 EINVAL);
	assert_ptr_equal(bad, list->next);
	post_recv(b, new_recv(b, 1, SMALL_BYTES));
	post_sends(pair.a, IBV_WR_SEND, 2);
	expect_wcs(b->recv_cq, 0, 2, IBV_WC_SUCCESS);
}

TEST(a_list_of_sends_is_posted_up_to_the_malformed_one)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *list = new_send_list(pair.a, IBV_WR_RDMA_WRITE, 4);
	struct ibv_send_wr *bad = NULL;

	list[2].opcode = OPCODE_UNKNOWN;
	assert_int_equal(ibv_post_send(pair.a->qp, list, &bad), EINVAL);
	assert_ptr_equal(bad, &list[2]);
	expect_wcs(pair.a->send_cq, 0, 2, IBV_WC_SUCCESS);
	expect_traffic(pair);
}

TEST(a_list_of_sends_is_posted_up_to_the_end_of_the_queue)
{
	struct pair pair = rc_pair();
	uint32_t depth = pair.a->granted.max_send_wr;
	struct ibv_send_wr *list = new_send_list(pair.a, IBV_WR_RDMA_WRITE, depth + 2);
	struct ibv_send_wr *bad = NULL;

	assert_int_equal(ibv_post_send(pair.a->qp, list, &bad), ENOMEM);
	assert_ptr_equal(bad, &list[depth]);
	expect_wcs(pair.a->send_cq, 0, depth, IBV_WC_SUCCESS);
	expect_traffic(pair);
}

static const struct {
	const char *name;
	enum ibv_qp_type type;
	enum ibv_wr_opcode opcode;
	uint32_t bytes;
} malformed[] = {
	{ "unknown opcode", IBV_QPT_RC, OPCODE_UNKNOWN, 8 },
	{ "TSO on RC", IBV_QPT_RC, IBV_WR_TSO, 8 },
	{ "short atomic", IBV_QPT_RC, IBV_WR_ATOMIC_FETCH_AND_ADD, 7 },
	{ "long atomic", IBV_QPT_RC, IBV_WR_ATOMIC_CMP_AND_SWP, 9 },
	{ "READ on UC", IBV_QPT_UC, IBV_WR_RDMA_READ, 8 },
	{ "compare and swap on UC", IBV_QPT_UC, IBV_WR_ATOMIC_CMP_AND_SWP, 8 },
	{ "fetch and add on UC", IBV_QPT_UC, IBV_WR_ATOMIC_FETCH_AND_ADD, 8 },
	{ "WRITE on UD", IBV_QPT_UD, IBV_WR_RDMA_WRITE, 8 },
	{ "WRITE with immediate on UD", IBV_QPT_UD, IBV_WR_RDMA_WRITE_WITH_IMM, 8 },
	{ "READ on UD", IBV_QPT_UD, IBV_WR_RDMA_READ, 8 },
	{ "fetch and add on UD", IBV_QPT_UD, IBV_WR_ATOMIC_FETCH_AND_ADD, 8 },
};

TEST_EACH(a_malformed_send_is_refused_and_harms_nothing, malformed)
{
	struct pair pair = pair_open((struct options){ .type = row->type });

	expect_send_refused(pair.a, new_send(pair.a, row->opcode, 1, row->bytes), EINVAL);
	expect_traffic(pair);
}

TEST_EACH(a_send_with_too_many_sges_is_refused, transports)
{
	struct pair pair = pair_open((struct options){ .type = row->type });
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_SEND, 1, SMALL_BYTES);

	wr->num_sge = pair.a->granted.max_send_sge + 1;
	expect_send_refused(pair.a, wr, EINVAL);
	wr->num_sge = -1;
	expect_send_refused(pair.a, wr, EINVAL);
	expect_traffic(pair);
}

TEST_EACH(inline_data_of_the_granted_size_is_sent_and_one_byte_more_is_refused, transports)
{
	const uint32_t requests[] = { 1, 220, 1024 };

	for (size_t i = 0; i < COUNT_OF(requests); i++) {
		struct pair pair = pair_open(
			(struct options){ .type = row->type, .cap.max_inline_data = requests[i] });
		uint32_t granted = pair.a->granted.max_inline_data;
		uint32_t header = header_bytes(pair.b);
		uint8_t *data = new_zeroed(granted + 1);
		struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_SEND, 1, 0);

		fill(data, granted);
		wr->send_flags |= IBV_SEND_INLINE;
		wr->sg_list[0] = (struct ibv_sge){ (uintptr_t)data, granted, 0 };
		wr->sg_list[1] = (struct ibv_sge){ (uintptr_t)data + granted, 1, 0 };
		wr->num_sge = 2;
		post_recv(pair.b, new_recv(pair.b, 2, BUFFER_BYTES));
		expect_send_refused(pair.a, wr, EINVAL);
		wr->num_sge = 1;
		perform(pair.a, wr);
		assert_int_equal(expect_success(pair.b->recv_cq, 2).byte_len, header + granted);
		assert_memory_equal(pair.b->buffer + header, data, granted);
	}
}

TEST(inline_lengths_whose_sum_wraps_are_refused)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_SEND, 1, 2);

	wr->sg_list[1] = sge_in(pair.a->mr, 0, UINT32_MAX);
	wr->num_sge = 2;
	wr->send_flags |= IBV_SEND_INLINE;
	expect_send_refused(pair.a, wr, EINVAL);
}

/* Cuts @bytes into @count pieces that run backwards through the buffer, with gaps between. */
static void cut(struct ibv_sge *sges, int count, const struct ibv_mr *mr, uint32_t bytes)
{
	for (int i = 0; i < count; i++) {
		size_t stride = BUFFER_BYTES / count;
		uint32_t piece = bytes * (i + 1) / count - bytes * i / count;

		sges[i] = sge_in(mr, (count - 1 - i) * stride + i, piece);
	}
}

/* Moves the pieces into one new array, and leaves zeroes where they were. */
static uint8_t *extract(const struct endpoint *endpoint, const struct ibv_sge *sges, int count)
{
	uint8_t *joined = new_pages(BUFFER_BYTES);
	uint8_t *end = joined;

	for (int i = 0; i < count; i++) {
		uint8_t *piece = endpoint->buffer + (sges[i].addr - (uintptr_t)endpoint->buffer);

		end = mempcpy(end, piece, sges[i].length);
		memset(piece, 0, sges[i].length);
	}
	return joined;
}

static void expect_pieces_arrive(enum ibv_wr_opcode opcode, int sge_count, uint32_t bytes)
{
	struct pair pair = pair_open((struct options){
		.cap = { .max_send_sge = sge_count, .max_recv_sge = sge_count } });
	struct ibv_send_wr *wr = new_send(pair.a, opcode, 1, 0);
	struct ibv_recv_wr *remote = new_recv(pair.b, 2, bytes);
	struct endpoint *sink = returns_data(opcode) ? pair.a : pair.b;

	fill(sink->peer->buffer, BUFFER_BYTES);
	wr->num_sge = sge_count;
	cut(wr->sg_list, wr->num_sge, pair.a->mr, bytes);
	if (is_send(opcode)) {
		/* One piece fewer, so that the two lists have different borders. */
		remote->num_sge = sge_count - 1;
		cut(remote->sg_list, remote->num_sge, pair.b->mr, bytes);
	}
	post_recv(pair.b, remote);
	perform(pair.a, wr);
	if (takes_receive(opcode))
		assert_int_equal(expect_success(pair.b->recv_cq, 2).byte_len, bytes);
	assert_memory_equal(extract(pair.a, wr->sg_list, wr->num_sge),
			    extract(pair.b, remote->sg_list, remote->num_sge), bytes);
	assert_true(all_zero(sink->buffer, BUFFER_BYTES));
}

TEST_EACH(lists_of_up_to_max_sge_pieces_are_gathered_and_scattered, transfers)
{
	const uint32_t sizes[] = { 20, 3000, 100003 };
	struct ibv_device_attr device = query_device(new_context()).orig_attr;

	for (size_t i = 0; i < COUNT_OF(sizes); i++) {
		expect_pieces_arrive(row->opcode, 3, sizes[i]);
		expect_pieces_arrive(row->opcode,
				     returns_data(row->opcode) ? device.max_sge_rd : device.max_sge,
				     sizes[i]);
	}
}

/* Together the requests have more pieces than one system call takes. */
TEST(a_long_list_of_requests_with_many_pieces_arrives_whole)
{
	const uint32_t count = 100;
	const size_t piece_bytes = 50;
	size_t pieces = query_device(new_context()).orig_attr.max_sge;
	struct pair pair = pair_open((struct options){ .cap.max_send_sge = pieces });
	struct ibv_send_wr *list = new_send_list(pair.a, IBV_WR_RDMA_WRITE, count);
	struct ibv_sge *sges = new_zeroed(count * pieces * sizeof(*sges));

	fill(pair.a->buffer, BUFFER_BYTES);
	for (size_t i = 0; i < count * pieces; i++)
		sges[i] = sge_in(pair.a->mr, 2 * i * piece_bytes, piece_bytes);
	for (size_t id = 0; id < count; id++) {
		list[id].sg_list = &sges[id * pieces];
		list[id].num_sge = pieces;
		aim_at(&list[id], pair.b->mr, id * pieces * piece_bytes);
	}
	post_send(pair.a, list);
	expect_wcs(pair.a->send_cq, 0, count, IBV_WC_SUCCESS);
	assert_memory_equal(pair.b->buffer, extract(pair.a, sges, count * pieces),
			    count * pieces * piece_bytes);
}

TEST(a_bad_key_in_a_later_piece_fails_the_request)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_SEND, 1, SMALL_BYTES);

	wr->sg_list[1] = sge_in(pair.a->mr, BUFFER_BYTES - 1, 2);
	wr->num_sge = 2;
	post_recv(pair.b, new_recv(pair.b, 2, KIB));
	expect_outcome(pair.a, wr, IBV_WC_LOC_PROT_ERR);
	expect_unharmed(pair.b);
}
