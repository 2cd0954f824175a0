/* When a poller pauses for a stream, and when it does not. */

#include "device/pacer.h"
#include "unit.h"

/* A poll that finds @entries and catches up. Says whether the next one will pause. */
static bool poll_all(struct pacer *pacer, uint32_t entries)
{
	pacer_begin_poll(pacer);
	while (entries--)
		pacer_count(pacer);
	pacer_caught_up(pacer);
	return pacer->resume_ns;
}

static void test_a_ping_pong_meets_only_the_trials(void **state)
{
	struct pacer pacer = { 0 };

	for (int message = 1; message <= 3 * PACER_TRIAL_ENTRIES; message++) {
		assert_false(poll_all(&pacer, 0));
		assert_int_equal(poll_all(&pacer, 1), message % PACER_TRIAL_ENTRIES == 0);
	}
}

static void test_pauses_go_on_only_while_they_gather_entries(void **state)
{
	struct pacer pacer = { 0 };

	assert_true(poll_all(&pacer, PACER_TRIAL_ENTRIES));
	for (int round = 0; round < 10; round++)
		assert_true(poll_all(&pacer, PACER_STREAM_ENTRIES));
	assert_false(poll_all(&pacer, PACER_STREAM_ENTRIES - 1));
	assert_false(poll_all(&pacer, PACER_STREAM_ENTRIES));
}

static void test_a_poller_that_is_behind_never_pauses(void **state)
{
	struct pacer pacer = { 0 };

	for (int entry = 0; entry < 2 * PACER_TRIAL_ENTRIES; entry++) {
		pacer_begin_poll(&pacer);
		pacer_count(&pacer);
		assert_int_equal(pacer.resume_ns, 0);
	}
}

static void test_a_pause_lasts_its_time(void **state)
{
	struct pacer pacer = { .has_paused = true };
	uint64_t start_ns = clock_now_ns();

	assert_true(poll_all(&pacer, PACER_STREAM_ENTRIES));
	for (uint64_t round = 1; round <= 100; round++) {
		assert_true(poll_all(&pacer, PACER_STREAM_ENTRIES));
		assert_true(clock_now_ns() - start_ns >= round * PACER_PAUSE_NS);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(test_a_ping_pong_meets_only_the_trials),
		cmocka_unit_test(test_pauses_go_on_only_while_they_gather_entries),
		cmocka_unit_test(test_a_poller_that_is_behind_never_pauses),
		cmocka_unit_test(test_a_pause_lasts_its_time),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
