/* rdma_cm and whole processes: forks, stops, deaths, and what many connections leave behind. */
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cm_fixture.h"

#define ROUNDS 5000
#define WARM_UP_ROUNDS 1500
#define GROWTH_MAX_BYTES (256 * KIB)
#define FLOOD 900
#define HELD_PORT 7471

static void connect_and_stay(void *port)
{
	struct rdma_cm_id *client = add_qp(resolve(new_id(RDMA_PS_TCP), NULL, *(uint16_t *)port));

	assert_int_equal(rdma_connect(client, NULL), 0);
	expect_cm_event(client, ESTABLISHED);
	pause();
}

TEST(a_killed_peer_is_disconnected_within_a_second_and_its_port_is_free)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, NULL, 1);
	pid_t child = start_child(connect_and_stay, &(uint16_t){ port_of(listener) });
	struct rdma_cm_id *server = add_qp(take_request(listener)->id);

	assert_int_equal(rdma_accept(server, NULL), 0);
	expect_cm_event(server, ESTABLISHED);
	kill(child, SIGKILL);
	assert_true(readable_within(server->channel->fd, 1000));
	expect_cm_event(server, DISCONNECTED);
	waitpid(child, NULL, 0);
	assert_int_equal(rdma_bind_addr(new_id(RDMA_PS_TCP), rdma_get_peer_addr(server)), 0);
}

static void bind_and_stop(void *address)
{
	assert_int_equal(rdma_bind_addr(new_id(RDMA_PS_TCP), address), 0);
	raise(SIGSTOP);
}

TEST(a_port_is_free_as_soon_as_its_holder_is_dead)
{
	struct sockaddr *address = ip_address("127.0.0.1", HELD_PORT);
	struct rdma_cm_id *heir = new_id(RDMA_PS_TCP);
	pid_t holder = start_child(bind_and_stop, address);

	waitpid(holder, NULL, WUNTRACED);
	expect_errno(rdma_bind_addr(heir, address), EADDRINUSE);
	kill(holder, SIGKILL);
	waitpid(holder, NULL, 0);
	assert_int_equal(rdma_bind_addr(heir, address), 0);
}

static void use_inherited(void *argument)
{
	struct cm_pair *pair = argument;
	struct rdma_event_channel *channel = pair->client->channel;
	struct cm_pair fresh = cm_pair_open(NULL);
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	expect_errno(rdma_disconnect(pair->client), EIO);
	expect_errno(rdma_get_cm_event(channel, &event), EIO);
	expect_errno(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP), EIO);
	rdma_destroy_ep(pair->client);
	rdma_destroy_event_channel(channel);
	pass_message(fresh.client, fresh.server);
}

TEST(a_forked_child_starts_afresh_and_cannot_harm_its_parent)
{
	struct cm_pair pair = cm_pair_open(NULL);

	finish_child(start_child(use_inherited, &pair));
	expect_no_cm_event(pair.server);
	pass_message(pair.client, pair.server);
}

static void listen_and_stop(void *pipe_fds)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, "127.0.0.1", 0);
	uint16_t port = port_of(listener);

	assert_int_equal(write(((int *)pipe_fds)[1], &port, sizeof(port)), sizeof(port));
	raise(SIGSTOP);
	for (uint32_t qpn = 1; qpn <= FLOOD; qpn++)
		assert_int_equal(expect_cm_event(listener, CONNECT_REQUEST)->param.conn.qp_num,
				 qpn);
}

/* More than the socket from the agent holds. */
TEST(a_stopped_listener_stalls_no_one_and_loses_no_request)
{
	struct rdma_event_channel *channel = new_cm_channel();
	struct rdma_conn_param param = { 0 };
	uint16_t port = 0;
	int ends[2];

	assert_int_equal(pipe(ends), 0);

	pid_t child = start_child(listen_and_stop, ends);

	close(ends[1]);
	assert_int_equal(read(ends[0], &port, sizeof(port)), sizeof(port));
	close(ends[0]);
	waitpid(child, NULL, WUNTRACED);
	for (param.qp_num = 1; param.qp_num <= FLOOD; param.qp_num++) {
		struct rdma_cm_id *id = NULL;

		rdma_create_id(channel, &id, NULL, RDMA_PS_TCP);
		resolve(own(OBJECT_CM_ID, id), "127.0.0.1", port);
		assert_int_equal(rdma_connect(id, &param), 0);
	}
	kill(child, SIGCONT);
	finish_child(child);
}

struct usage {
	size_t descriptors;
	size_t resident_bytes;
};

static struct usage usage_of(pid_t process)
{
	struct usage usage;
	char text[128];
	glob_t paths;

	snprintf(text, sizeof(text), "/proc/%d/fd/*", process);
	assert_int_equal(glob(text, 0, NULL, &paths), 0);
	usage.descriptors = paths.gl_pathc;
	globfree(&paths);
	usage.resident_bytes = process_resident_bytes(process);
	return usage;
}

static void run_rounds(int count)
{
	while (count--) {
		struct cm_pair pair = cm_pair_open("127.0.0.1");

		pass_message(pair.client, pair.server);
		assert_int_equal(rdma_disconnect(pair.client), 0);
		expect_cm_event(pair.server, DISCONNECTED);
		assert_int_equal(rdma_disconnect(pair.server), 0);
		expect_cm_event(pair.client, DISCONNECTED);
		assert_int_equal(destroy_all(), 0);
	}
}

TEST(many_rounds_leave_descriptors_and_memory_flat)
{
	run_rounds(WARM_UP_ROUNDS);

	pid_t processes[] = { getpid(), find_agent() };
	struct usage before[] = { usage_of(processes[0]), usage_of(processes[1]) };

	run_rounds(ROUNDS);
	for (int i = 0; i < 2; i++) {
		struct usage after = usage_of(processes[i]);

		assert_int_equal(after.descriptors, before[i].descriptors);
#ifndef __SANITIZE_ADDRESS__ /* It holds freed memory back. */
		assert_in_range(after.resident_bytes, 0,
				before[i].resident_bytes + GROWTH_MAX_BYTES);
#endif
	}
}

static void lose_the_agent(void *unused)
{
	char fabric[64];

	snprintf(fabric, sizeof(fabric), "doomed-%d-%llu", getpid(), (unsigned long long)now_ns());
	setenv("UROCE_FABRIC", fabric, true);

	struct cm_pair pair = cm_pair_open(NULL);
	struct rdma_cm_id *wildcard = new_listener(RDMA_PS_TCP, "0.0.0.0", 1);
	struct rdma_cm_id *synchronous = NULL;
	struct rdma_cm_id *requested;

	rdma_create_id(NULL, &synchronous, NULL, RDMA_PS_TCP);
	assert_int_equal(rdma_bind_addr(own(OBJECT_CM_ID, synchronous), ip_address(NULL, 0)), 0);
	assert_int_equal(rdma_listen(synchronous, 1), 0);

	kill(find_agent(), SIGKILL);
	expect_errno(rdma_get_request(synchronous, &requested), ENODEV);
	expect_cm_event(pair.client, DEVICE_REMOVAL);
	expect_cm_event(pair.server, DEVICE_REMOVAL);
	expect_cm_event(wildcard, DEVICE_REMOVAL);
	expect_errno(rdma_disconnect(pair.client), ENODEV);

	struct cm_pair fresh = cm_pair_open(NULL);

	assert_ptr_not_equal(fresh.client->verbs, pair.client->verbs);
	pass_message(fresh.client, fresh.server);
	assert_int_equal(destroy_all(), 0);
}

TEST(the_agents_death_removes_the_device_and_a_new_one_takes_over)
{
	finish_child(start_child(lose_the_agent, NULL));
}
