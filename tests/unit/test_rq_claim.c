/* How senders claim receives, and give them back. */

#include "owner.h"

#define FIRST_SENDER 2
#define LAST_SENDER ((1U << PROCESS_ID_BITS) - 1)

static void complete(struct owner *owner, struct claim claim)
{
	assert_true(rq_spend(&claim));
	rq_release(&owner->rq, claim.slot);
}

static void test_each_receive_is_claimed_once_and_in_order(void **state)
{
	struct owner *owner = *state;

	owner_expect_no_receive(owner);
	owner_post(owner, 0, OWNER_RECEIVES);
	for (uint32_t id = 0; id < OWNER_RECEIVES; id++)
		owner_expect_claim(owner, FIRST_SENDER + id % 2, id);
	owner_expect_no_receive(owner);
}

static void test_returned_receives_go_first_and_oldest_first(void **state)
{
	struct owner *owner = *state;

	owner_post(owner, 0, 3);

	struct claim held = owner_expect_claim(owner, FIRST_SENDER, 0);
	struct claim spent = owner_expect_claim(owner, FIRST_SENDER, 1);

	assert_true(rq_spend(&spent));
	rq_return(&spent);
	rq_return(&held);
	for (uint32_t id = 0; id < 3; id++)
		owner_expect_claim(owner, LAST_SENDER, id);

	rq_return(&held); /* It is another's by now. */
	assert_false(rq_spend(&held));
	owner_expect_no_receive(owner);
}

static void test_a_dead_process_loses_only_its_unspent_claims(void **state)
{
	struct owner *owner = *state;

	owner_post(owner, 0, 3);

	struct claim spent = owner_expect_claim(owner, LAST_SENDER, 0);
	struct claim living = owner_expect_claim(owner, FIRST_SENDER, 1);

	owner_expect_claim(owner, LAST_SENDER, 2);
	assert_true(rq_spend(&spent));
	rq_return_claims(owner->rq.shared, LAST_SENDER);
	owner_expect_claim(owner, FIRST_SENDER, 2);
	owner_expect_no_receive(owner);
	assert_true(rq_spend(&living));
}

static void test_a_claim_that_the_owner_took_back_cannot_be_spent(void **state)
{
	struct owner *owner = *state;

	owner_post(owner, 0, 1);

	struct claim claim = owner_expect_claim(owner, FIRST_SENDER, 0);

	rq_return_claims(owner->rq.shared, 0);
	assert_false(rq_spend(&claim));
	owner_expect_claim(owner, OWNER_ID, 0);
}

static void test_a_claimer_that_stopped_before_moving_the_head_holds_up_no_other(void **state)
{
	struct owner *owner = *state;
	uint32_t end = 10 * OWNER_RECEIVES;

	owner_post(owner, 0, 1);

	struct claim stopped = owner_expect_claim(owner, FIRST_SENDER, 0);

	owner->rq.shared->head--;
	for (uint32_t id = 1; id < end; id++) {
		owner_post(owner, id, 1);
		complete(owner, owner_expect_claim(owner, LAST_SENDER, id));
	}
	assert_int_equal(owner->rq.slots[stopped.slot].wr_id, 0);
	assert_true(rq_spend(&stopped));
}

/* Seven divides no power of two, so one batch lies across the wrap. */
static void test_order_and_limit_hold_across_the_wrap_of_positions(void **state)
{
	struct owner *owner = *state;
	struct rq_shared *shared = owner->rq.shared;
	uint32_t lap = shared->slot_count;
	struct claim claims[7];

	owner->rq.tail = -2 * lap;
	owner->rq.released = owner->rq.tail;
	shared->head = owner->rq.tail;
	for (uint32_t first = 0; first < 4 * lap; first += 7) {
		owner_post(owner, first, 7);
		shared->limit = first > lap ? 3 : 0; /* Once the ring has real positions. */
		for (uint32_t i = 0; i < 7; i++) {
			claims[i] = owner_expect_claim(owner, FIRST_SENDER, first + i);
			assert_int_equal(rq_crossed_limit(&claims[i]), first > lap && i == 4);
		}
		for (uint32_t i = 0; i < 7; i++)
			rq_return(&claims[i]);
		for (uint32_t i = 0; i < 7; i++)
			complete(owner, owner_expect_claim(owner, LAST_SENDER, first + i));
		owner_expect_no_receive(owner);
	}
	assert_in_range(shared->head, lap, 3 * lap);
}

#define TEST(function) cmocka_unit_test_setup_teardown(function, owner_create, owner_destroy)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(test_each_receive_is_claimed_once_and_in_order),
		TEST(test_returned_receives_go_first_and_oldest_first),
		TEST(test_a_dead_process_loses_only_its_unspent_claims),
		TEST(test_a_claim_that_the_owner_took_back_cannot_be_spent),
		TEST(test_a_claimer_that_stopped_before_moving_the_head_holds_up_no_other),
		TEST(test_order_and_limit_hold_across_the_wrap_of_positions),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
