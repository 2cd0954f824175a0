/* The ids of rdma_create_ep(), whose calls wait for their events. */
#include <stdio.h>

#include "cm_fixture.h"

static struct rdma_cm_id *new_ep(int flags, enum ibv_qp_type type, uint16_t port)
{
	struct ibv_qp_init_attr attr = { .cap = { 4, 4, 1, 1, 0 }, .sq_sig_all = true };
	struct rdma_addrinfo hints = { .ai_flags = flags, .ai_qp_type = type };
	struct rdma_addrinfo *info;
	struct rdma_cm_id *id = NULL;
	char service[8];

	snprintf(service, sizeof(service), "%u", port);
	assert_int_equal(rdma_getaddrinfo("127.0.0.1", service, &hints, &info), 0);
	rdma_create_ep(&id, info, NULL, &attr);
	rdma_freeaddrinfo(info);
	return own(OBJECT_CM_ID, id);
}

static int connect_and_wait(void *id)
{
	return rdma_connect(id, NULL) ? errno : 0;
}

static int disconnect_and_wait(void *id)
{
	return rdma_disconnect(id);
}

TEST_EACH(synchronous_endpoints_connect, transports)
{
	struct rdma_cm_id *listener = new_ep(RAI_PASSIVE, row->type, 0);
	struct rdma_cm_id *client = new_ep(0, row->type, port_of(listener));
	struct rdma_cm_id *server = NULL;

	assert_int_equal(rdma_listen(listener, 0), 0);

	struct background *call = background_start(connect_and_wait, client);

	rdma_get_request(listener, &server);
	own(OBJECT_CM_ID, server);
	assert_int_equal(server->event->event, RDMA_CM_EVENT_CONNECT_REQUEST);
	assert_int_equal(rdma_accept(server, NULL), 0);
	assert_int_equal(background_finish(call), 0);
	assert_int_equal(client->event->event, RDMA_CM_EVENT_ESTABLISHED);
	if (row->type == IBV_QPT_UD)
		return;
	pass_message(client, server);
	call = background_start(disconnect_and_wait, client);
	assert_int_equal(rdma_disconnect(server), 0);
	assert_int_equal(background_finish(call), 0);
	assert_int_equal(server->event->event, RDMA_CM_EVENT_DISCONNECTED);
	assert_int_equal(rdma_disconnect(server), 0);
}

TEST(a_synchronous_connect_reports_a_refusal)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, "127.0.0.1", 1);

	assert_int_equal(connect_and_wait(new_ep(0, IBV_QPT_RC, 1)), ECONNREFUSED);
	assert_int_equal(connect_and_wait(new_ep(0, IBV_QPT_UC, port_of(listener))), ECONNREFUSED);
	expect_errno(rdma_get_request(listener, &listener), EINVAL);
}

TEST(an_endpoint_with_no_qp_type_takes_that_of_its_port_space)
{
	struct rdma_cm_id *listener = new_listener(RDMA_PS_TCP, NULL, 1);
	struct rdma_addrinfo info = { .ai_port_space = RDMA_PS_TCP,
				      .ai_dst_addr = rdma_get_local_addr(listener) };
	struct rdma_cm_id *client = NULL;

	rdma_create_ep(&client, &info, NULL, NULL);
	assert_int_equal(rdma_migrate_id(own(OBJECT_CM_ID, client), new_cm_channel()), 0);
	pass_message(client, connect_to(listener, add_qp(client)));
}

#define SHARING_NS UINT64_C(2000000000)

static atomic_bool is_sharing_over;

/* Returns zero, or the errno of a call that should not have failed. */
static int refuse_requests(void *listener)
{
	while (!is_sharing_over) {
		struct rdma_cm_id *id;

		if (!rdma_get_request(listener, &id))
			rdma_destroy_id(id);
		else if (errno != EAGAIN)
			return errno;
	}
	return 0;
}

static void share_a_listener(void *unused)
{
	struct rdma_cm_id *listener = new_ep(RAI_PASSIVE, IBV_QPT_RC, 0);
	struct rdma_event_channel *channel = new_cm_channel();

	assert_int_equal(rdma_listen(listener, 0), 0);
	set_nonblocking(listener->channel->fd);

	struct background *threads[] = { background_start(refuse_requests, listener),
					 background_start(refuse_requests, listener) };

	for (uint64_t end_ns = now_ns() + SHARING_NS; now_ns() < end_ns;) {
		struct rdma_cm_id *id = NULL;

		rdma_create_id(channel, &id, NULL, RDMA_PS_TCP);
		resolve(id, "127.0.0.1", port_of(listener));
		assert_int_equal(rdma_connect(id, &(struct rdma_conn_param){ .qp_num = 5 }), 0);
		expect_cm_event(id, REJECTED);
		rdma_destroy_id(id);
	}
	is_sharing_over = true;
	assert_false(background_finish(threads[0]) || background_finish(threads[1]));
}

/* In a child, so that a failure ends the threads too. */
TEST(threads_may_share_a_synchronous_listener)
{
#ifdef __SANITIZE_THREAD__ /* It checks nothing in the child of a program with threads. */
	share_a_listener(NULL);
#else
	finish_child(start_child(share_a_listener, NULL));
#endif
}
