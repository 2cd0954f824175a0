/* Reliable connections when all goes well. */
#include "harness.h"

/* Each side of every size at which a carrier may change its method. */
static const uint32_t sizes[] = { 0,   1,    16,   17,	 32,   33,   64,    65,
				  255, 1024, 1025, 4095, 4096, 4097, 65536, 500001 };

TEST_EACH(exactly_the_bytes_asked_for_are_moved, transfers)
{
	struct pair pair = rc_pair();

	for (size_t i = 0; i < COUNT_OF(sizes); i++)
		expect_transfer(pair, row->opcode, sizes[i]);
}

TEST_EACH(every_path_mtu_carries_long_messages, transfers)
{
	struct pair pair = pair_create((struct options){ 0 });
	enum ibv_mtu largest = query_port(pair.a->context).active_mtu;

	for (enum ibv_mtu mtu = IBV_MTU_256; mtu <= largest; mtu++) {
		pair.a->attr.path_mtu = mtu;
		pair.b->attr.path_mtu = mtu;
		pair_reconnect(pair);
		expect_transfer(pair, row->opcode, 10000);
		expect_transfer(pair, row->opcode, 8192);
	}
}

TEST_EACH(the_completion_of_a_request_describes_it, operations)
{
	struct pair pair = rc_pair();

	post_recvs(pair.b, 1);

	struct ibv_wc wc = perform(pair.a, new_send(pair.a, row->opcode, UINT64_MAX, SMALL_BYTES));

	assert_int_equal(wc.opcode, completion_opcode(row->opcode));
	assert_int_equal(wc.wc_flags, has_immediate(row->opcode) ? IBV_WC_WITH_IMM : 0);
	if (returns_data(row->opcode))
		assert_int_equal(wc.byte_len, SMALL_BYTES);
}

TEST_EACH(the_responder_learns_only_of_what_takes_a_receive, operations)
{
	struct pair pair = rc_pair();

	post_recvs(pair.b, 2);
	perform(pair.a, new_send(pair.a, row->opcode, 1, SMALL_BYTES));
	if (takes_receive(row->opcode)) {
		struct ibv_wc wc = expect_success(pair.b->recv_cq, 0);

		assert_int_equal(wc.opcode,
				 is_send(row->opcode) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
		assert_int_equal(wc.qp_num, pair.b->qp->qp_num);
		assert_int_equal(wc.wc_flags, has_immediate(row->opcode) ? IBV_WC_WITH_IMM : 0);
		if (has_immediate(row->opcode))
			assert_int_equal(ntohl(wc.imm_data), IMMEDIATE);
	}
	expect_unharmed(pair.b);
}

TEST(a_write_with_immediate_does_not_use_the_buffer_of_its_receive)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_RDMA_WRITE_WITH_IMM, 1, KIB);

	fill(pair.a->buffer, KIB);
	post_recvs(pair.b, 1);
	aim_at(wr, pair.b->mr, KIB);
	perform(pair.a, wr);
	assert_int_equal(expect_success(pair.b->recv_cq, 0).byte_len, KIB);
	assert_true(all_zero(pair.b->buffer, KIB));
}

TEST_EACH(an_empty_request_needs_no_sge_and_no_key, transfers)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = new_send(pair.a, row->opcode, 1, 0);

	post_recv(pair.b, &(struct ibv_recv_wr){ .wr_id = 2 });
	wr->sg_list = NULL;
	wr->num_sge = 0;
	aim(wr, 1, 0xdeadbeef);
	perform(pair.a, wr);
	if (takes_receive(row->opcode))
		assert_int_equal(expect_success(pair.b->recv_cq, 2).byte_len, 0);
}

TEST(the_key_of_an_empty_sge_is_not_checked)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_SEND, 1, 10);
	struct ibv_recv_wr *recv = new_recv(pair.b, 2, 5);

	fill(pair.a->buffer, 20);
	wr->sg_list[1] = (struct ibv_sge){ .addr = 1, .lkey = 0xdeadbeef };
	wr->sg_list[2] = sge_in(pair.a->mr, 10, 10);
	wr->num_sge = 3;
	recv->sg_list[1] = wr->sg_list[1];
	recv->sg_list[2] = sge_in(pair.b->mr, 5, 15);
	recv->num_sge = 3;
	post_recv(pair.b, recv);
	perform(pair.a, wr);
	expect_success(pair.b->recv_cq, 2);
	assert_memory_equal(pair.b->buffer, pair.a->buffer, 20);
}

/* No receive is posted at first, so the device has to keep the message for later. */
TEST_EACH(a_posted_request_and_its_inline_data_may_be_reused_at_once, transfers)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = new_send(pair.a, row->opcode, 1, 40);
	uint8_t *source = returns_data(row->opcode) ? pair.b->buffer : pair.a->buffer;
	uint8_t *sink = returns_data(row->opcode) ? pair.a->buffer : pair.b->buffer;
	uint8_t message[40];

	fill(message, sizeof(message));
	memcpy(source, message, sizeof(message));
	wr->send_flags |= returns_data(row->opcode) ? 0 : IBV_SEND_INLINE;
	post_send(pair.a, new_send(pair.a, IBV_WR_SEND, 0, 0));
	post_send(pair.a, wr);
	memset(pair.a->buffer, 0, sizeof(message));
	memset(wr->sg_list, 0xff, sizeof(*wr->sg_list));
	memset(wr, 0xff, sizeof(*wr));

	post_recv(pair.b, new_recv(pair.b, 0, KIB));
	post_recv(pair.b, new_recv(pair.b, 1, KIB));
	expect_wcs(pair.a->send_cq, 0, 2, IBV_WC_SUCCESS);
	expect_wcs(pair.b->recv_cq, 0, 1 + takes_receive(row->opcode), IBV_WC_SUCCESS);
	assert_memory_equal(sink, message, sizeof(message));
}

TEST(inline_data_is_gathered_from_unregistered_memory)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_RDMA_WRITE, 1, 0);

	wr->sg_list[0] = (struct ibv_sge){ (uintptr_t) "scatter", 7, 0xdeadbeef };
	wr->sg_list[1] = (struct ibv_sge){ (uintptr_t) "-gather", 7, 0 };
	wr->num_sge = 2;
	wr->send_flags |= IBV_SEND_INLINE;
	perform(pair.a, wr);
	assert_string_equal((char *)pair.b->buffer, "scatter-gather");
}

TEST(a_fenced_send_carries_what_the_read_before_it_fetched)
{
	const uint32_t bytes = 64 * KIB;
	struct pair pair = rc_pair();
	struct ibv_send_wr *read = new_send(pair.a, IBV_WR_RDMA_READ, 0, bytes);

	fill(pair.b->buffer + bytes, bytes);
	post_recv(pair.b, new_recv(pair.b, 2, bytes));
	aim_at(read, pair.b->mr, bytes);
	read->next = new_send(pair.a, IBV_WR_SEND, 1, bytes);
	read->next->send_flags |= IBV_SEND_FENCE;
	post_send(pair.a, read);
	expect_wcs(pair.a->send_cq, 0, 2, IBV_WC_SUCCESS);
	expect_success(pair.b->recv_cq, 2);
	assert_memory_equal(pair.b->buffer, pair.b->buffer + bytes, bytes);
}

TEST(a_write_is_whole_once_its_last_byte_is_seen)
{
	const uint32_t bytes = 300000;
	struct pair pair = rc_pair();

	fill(pair.a->buffer, bytes);
	post_send(pair.a, new_send(pair.a, IBV_WR_RDMA_WRITE, 1, bytes));
	expect_byte(pair.b->buffer + bytes - 1, pair.a->buffer[bytes - 1]);
	assert_memory_equal(pair.b->buffer, pair.a->buffer, bytes);
}

TEST(an_unsignalled_request_runs_without_a_completion)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_SEND, 1, SMALL_BYTES);

	post_recvs(pair.b, 1);
	wr->send_flags = 0;
	post_send(pair.a, wr);
	expect_success(pair.b->recv_cq, 0);
	expect_no_wc(pair.a->send_cq);
}

TEST(a_qp_that_signals_all_ignores_the_flag)
{
	struct pair pair = pair_open((struct options){ .signal_all = true });
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_RDMA_WRITE, 1, SMALL_BYTES);

	wr->send_flags = 0;
	perform(pair.a, wr);
}

TEST(reads_beyond_the_agreed_depth_wait_their_turn)
{
	struct pair pair = pair_create((struct options){ 0 });

	pair.a->attr.max_rd_atomic = 1;
	pair.b->attr.max_dest_rd_atomic = 1;
	pair_connect(pair);
	post_sends(pair.a, IBV_WR_RDMA_READ, 100);
	expect_wcs(pair.a->send_cq, 0, 100, IBV_WC_SUCCESS);
}

TEST(queues_keep_working_in_both_directions_as_their_rings_wrap)
{
	const uint32_t burst = 37;
	struct pair pair = pair_open((struct options){ .cqe = 63 });
	struct endpoint *sides[] = { pair.a, pair.b };

	for (int round = 0; round < 100; round++) {
		for (size_t i = 0; i < COUNT_OF(sides); i++) {
			post_recvs(sides[i]->peer, burst);
			post_sends(sides[i], IBV_WR_SEND, burst);
		}
		for (size_t i = 0; i < COUNT_OF(sides); i++) {
			expect_wcs(sides[i]->recv_cq, 0, burst, IBV_WC_SUCCESS);
			expect_wcs(sides[i]->send_cq, 0, burst, IBV_WC_SUCCESS);
		}
	}
}

TEST(a_qp_can_be_connected_to_itself)
{
	struct endpoint *self = endpoint_open((struct options){ 0 });
	struct ibv_send_wr *wr = new_send(self, IBV_WR_SEND, 1, KIB);

	fill(self->buffer + KIB, KIB);
	wr->sg_list[0] = sge_in(self->mr, KIB, KIB);
	post_send(self, wr);
	post_recv(self, new_recv(self, 2, KIB));
	expect_success(self->send_cq, 1);
	expect_success(self->recv_cq, 2);
	assert_memory_equal(self->buffer, self->buffer + KIB, KIB);
}
