/* The values that atomics fetch and leave. How they fail is in test_rc_errors.c. */
#include "harness.h"

#define WIDE 0x0123456789abcdefULL

static const struct {
	const char *name;
	enum ibv_wr_opcode opcode;
	uint64_t before;
	uint64_t compare_add;
	uint64_t swap;
	uint64_t after;
} atomics[] = {
	{ "add", IBV_WR_ATOMIC_FETCH_AND_ADD, WIDE, 0x11, 7, WIDE + 0x11 },
	{ "add with a carry", IBV_WR_ATOMIC_FETCH_AND_ADD, UINT32_MAX, 1, 0, 1ULL << 32 },
	{ "add that wraps", IBV_WR_ATOMIC_FETCH_AND_ADD, 5, UINT64_MAX, 0, 4 },
	{ "swap", IBV_WR_ATOMIC_CMP_AND_SWP, WIDE, WIDE, ~WIDE, ~WIDE },
	{ "swap, low bit unequal", IBV_WR_ATOMIC_CMP_AND_SWP, WIDE, WIDE ^ 1, 7, WIDE },
	{ "swap, high bit unequal", IBV_WR_ATOMIC_CMP_AND_SWP, WIDE, WIDE ^ 1ULL << 63, 7, WIDE },
};

TEST_EACH(an_atomic_changes_one_word_and_returns_the_old_value_in_host_order, atomics)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = new_send(pair.a, row->opcode, 1, SMALL_BYTES);
	uint64_t *fetched = (uint64_t *)pair.a->buffer;
	uint64_t *target = (uint64_t *)pair.b->buffer;

	target[1] = row->before;
	aim_at(wr, pair.b->mr, sizeof(*target));
	wr->wr.atomic.compare_add = row->compare_add;
	wr->wr.atomic.swap = row->swap;
	perform(pair.a, wr);
	assert_int_equal(fetched[0], row->before);
	assert_int_equal(target[1], row->after);
	assert_int_equal(fetched[1] | target[0] | target[2], 0);
}

TEST(a_list_of_adds_runs_in_order_and_each_once)
{
	const uint32_t count = 100;
	struct pair pair = rc_pair();
	struct ibv_send_wr *list = new_send_list(pair.a, IBV_WR_ATOMIC_FETCH_AND_ADD, count);
	struct ibv_sge *sges = new_zeroed(count * sizeof(*sges));
	const uint64_t *fetched = (uint64_t *)pair.a->buffer;

	for (size_t i = 0; i < count; i++) {
		sges[i] = sge_in(pair.a->mr, i * sizeof(*fetched), sizeof(*fetched));
		list[i].sg_list = &sges[i];
		list[i].wr.atomic.compare_add = 1;
	}
	post_send(pair.a, list);
	expect_wcs(pair.a->send_cq, 0, count, IBV_WC_SUCCESS);
	for (size_t i = 0; i < count; i++)
		assert_int_equal(fetched[i], i);
	assert_int_equal(*(uint64_t *)pair.b->buffer, count);
}

TEST(the_local_buffer_of_an_atomic_needs_no_alignment)
{
	struct pair pair = rc_pair();
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_ATOMIC_FETCH_AND_ADD, 1, SMALL_BYTES);

	fill(pair.b->buffer, SMALL_BYTES);
	wr->sg_list[0].addr += 3;
	perform(pair.a, wr);
	assert_memory_equal(pair.a->buffer + 3, pair.b->buffer, SMALL_BYTES);
}
