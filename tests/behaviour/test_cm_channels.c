/* Event channels: their descriptors, signals, cancellation, acknowledgement and migration. */
#include <signal.h>

#include "cm_fixture.h"

static void raise_event(struct rdma_cm_id *id)
{
	assert_int_equal(rdma_resolve_addr(id, NULL, ip_address("127.0.0.1", 1), 1), 0);
}

static int wait_for_event(void *channel)
{
	struct rdma_cm_event *event;

	return rdma_get_cm_event(channel, &event) ? errno : rdma_ack_cm_event(event);
}

TEST(the_descriptor_is_readable_exactly_while_an_event_waits)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	set_nonblocking(id->channel->fd);
	assert_int_equal(wait_for_event(id->channel), EAGAIN);
	raise_event(id);
	assert_int_equal(rdma_resolve_route(id, 1), 0);
	assert_ptr_equal(expect_cm_event(id, ADDR_RESOLVED)->id, id);
	expect_cm_event(id, ROUTE_RESOLVED);
	expect_no_cm_event(id);
	assert_int_equal(wait_for_event(id->channel), EAGAIN);
}

TEST(a_signal_interrupts_a_wait)
{
	assert_int_equal(background_interrupt(background_start(wait_for_event, new_cm_channel())),
			 EINTR);
}

static void ignore(int number)
{
}

TEST(a_handler_that_restarts_calls_does_not)
{
	struct sigaction restarting = { .sa_handler = ignore, .sa_flags = SA_RESTART };
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct background *wait = background_start(wait_for_event, id->channel);

	sigaction(SIGUSR2, &restarting, NULL);
	stay_quiet();
	pthread_kill(wait->thread, SIGUSR2);
	stay_quiet();
	raise_event(id);
	assert_int_equal(background_finish(wait), 0);
}

static void *wait_until_cancelled(void *channel)
{
	wait_for_event(channel);
	return NULL;
}

TEST(a_cancelled_waiter_leaves_the_channel_usable)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	pthread_t thread;
	void *result;

	assert_int_equal(pthread_create(&thread, NULL, wait_until_cancelled, id->channel), 0);
	stay_quiet();
	pthread_cancel(thread);
	pthread_join(thread, &result);
	assert_ptr_equal(result, PTHREAD_CANCELED); // NOLINT(performance-no-int-to-ptr)
	raise_event(id);
	expect_cm_event(id, ADDR_RESOLVED);
}

TEST(destroying_an_id_withdraws_its_events_and_awaits_those_that_were_taken)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);
	struct rdma_event_channel *channel = id->channel;
	struct rdma_cm_event *event;

	raise_event(id);
	assert_int_equal(rdma_resolve_route(id, 1), 0);
	assert_int_equal(rdma_get_cm_event(channel, &event), 0);

	struct background *destruction = background_start(destroy, id);

	stay_quiet();

	bool was_early = destruction->done;

	rdma_ack_cm_event(event);
	assert_int_equal(background_finish(destruction), 0);
	assert_false(was_early || readable_within(channel->fd, 0));
}

TEST(migrating_takes_the_waiting_events_along)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, NULL, 1);
	int old_fd = listener->channel->fd;

	assert_int_equal(rdma_connect(new_client(listener, NULL), NULL), 0);
	assert_true(readable_within(old_fd, PATIENCE_MS));
	assert_int_equal(rdma_migrate_id(listener, new_cm_channel()), 0);
	assert_false(readable_within(old_fd, 0));
	take_request(listener);
}

TEST(an_id_migrates_between_synchronous_use_and_a_channel)
{
	struct rdma_cm_id *id = new_id(RDMA_PS_TCP);

	assert_int_equal(rdma_migrate_id(id, NULL), 0);
	expect_errno(rdma_migrate_id(id, NULL), EINVAL);
	raise_event(id);
	assert_int_equal(id->event->event, RDMA_CM_EVENT_ADDR_RESOLVED);
	assert_int_equal(rdma_migrate_id(id, new_cm_channel()), 0);
	assert_int_equal(rdma_resolve_route(id, 1), 0);
	assert_null(id->event);
	expect_cm_event(id, ROUTE_RESOLVED);
}
