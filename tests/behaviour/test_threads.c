/* Verbs called from several threads at once. Each thread returns 0, or the line that went wrong. */
#include "harness.h"

#define THREADS 4
#define ROUNDS 1000
#define TOTAL (THREADS * ROUNDS)

#define check(condition)                                                                           \
	do {                                                                                       \
		if (!(condition))                                                                  \
			return __LINE__;                                                           \
	} while (0)

struct worker {
	struct endpoint *endpoint;
	struct ibv_send_wr *wr; /* The worker's own. */
	uint64_t first_id;
	atomic_int *seen; /* How often each of TOTAL values came up, in any worker. */
	atomic_int *progress;
};

struct team {
	struct worker workers[THREADS];
	struct background *threads[THREADS];
	atomic_int seen[TOTAL];
	atomic_int progress;
};

static struct team *new_team(struct endpoint *endpoint, enum ibv_wr_opcode opcode)
{
	struct team *team = new_zeroed(sizeof(*team));

	for (size_t i = 0; i < THREADS; i++)
		team->workers[i] = (struct worker){
			.endpoint = endpoint,
			.wr = new_send(endpoint, opcode, 0, SMALL_BYTES),
			.first_id = i * ROUNDS,
			.seen = team->seen,
			.progress = &team->progress,
		};
	return team;
}

static void team_start(struct team *team, int (*function)(void *worker))
{
	for (size_t i = 0; i < THREADS; i++)
		team->threads[i] = background_start(function, &team->workers[i]);
}

/* Returns the result of a worker that failed, if any did. */
static int team_finish(struct team *team)
{
	int failure = 0;

	for (size_t i = 0; i < THREADS; i++) {
		int line = background_finish(team->threads[i]);

		failure = line ? line : failure;
	}
	return failure;
}

static void expect_each_seen_once(const struct team *team)
{
	for (int value = 0; value < TOTAL; value++)
		require(team->seen[value] == 1, "%d came up %d times", value, team->seen[value]);
}

static bool post(const struct worker *worker)
{
	struct ibv_send_wr *bad;

	return ibv_post_send(worker->endpoint->qp, worker->wr, &bad) == 0;
}

static bool succeeds(struct ibv_cq *cq, struct ibv_wc *wc)
{
	return poll_within(cq, wc, PATIENCE_MS) && wc->status == IBV_WC_SUCCESS;
}

/* Each worker polls as often as it posts, but takes whichever completion comes first. */
static int send_and_poll(void *argument)
{
	struct worker *worker = argument;
	struct ibv_wc wc;

	for (int round = 0; round < ROUNDS; round++) {
		worker->wr->wr_id = worker->first_id + round;
		worker->wr->imm_data = worker->wr->wr_id;
		check(post(worker));
		check(succeeds(worker->endpoint->send_cq, &wc) && wc.wr_id < TOTAL);
		worker->seen[wc.wr_id]++;
	}
	return 0;
}

static int receive_and_poll(void *argument)
{
	struct worker *worker = argument;
	struct endpoint *endpoint = worker->endpoint;
	struct ibv_recv_wr recv = { .sg_list = worker->wr->sg_list, .num_sge = 1 };
	struct ibv_recv_wr *bad;
	struct ibv_wc wc;

	for (int round = 0; round < ROUNDS; round++) {
		check(!(endpoint->srq ? ibv_post_srq_recv(endpoint->srq, &recv, &bad)
				      : ibv_post_recv(endpoint->qp, &recv, &bad)));
		check(succeeds(endpoint->recv_cq, &wc) && wc.imm_data < TOTAL);
		worker->seen[wc.imm_data]++;
	}
	return 0;
}

static const struct {
	const char *name;
	bool qp_each;
} sharings[] = { { "one QP", false }, { "a QP each, on one SRQ and CQ", true } };

TEST_EACH(threads_that_share_queues_lose_and_repeat_nothing, sharings)
{
	struct pair pair = pair_open((struct options){ .with_srq = row->qp_each });
	struct team *senders = new_team(pair.a, IBV_WR_SEND_WITH_IMM);
	struct team *receivers = new_team(pair.b, IBV_WR_SEND);

	for (size_t i = 1; row->qp_each && i < THREADS; i++) {
		senders->workers[i].endpoint = pair_beside(pair.b).a;
		senders->workers[i].wr = new_send(senders->workers[i].endpoint,
						  IBV_WR_SEND_WITH_IMM, 0, SMALL_BYTES);
	}
	team_start(receivers, receive_and_poll);
	team_start(senders, send_and_poll);

	int sender_failure = team_finish(senders);

	assert_int_equal(team_finish(receivers), 0);
	assert_int_equal(sender_failure, 0);
	expect_each_seen_once(senders);
	expect_each_seen_once(receivers);
}

static int build_and_poll(void *argument)
{
	struct worker *worker = argument;
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(worker->endpoint->qp);
	const struct ibv_send_wr *wr = worker->wr;
	struct ibv_wc wc;

	for (int round = 0; round < ROUNDS; round++) {
		ibv_wr_start(qp);
		qp->wr_id = worker->first_id + round;
		qp->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_rdma_write(qp, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr);
		ibv_wr_set_sge_list(qp, 1, wr->sg_list);
		check(ibv_wr_complete(qp) == 0);
		check(succeeds(worker->endpoint->send_cq, &wc) && wc.wr_id < TOTAL);
		worker->seen[wc.wr_id]++;
	}
	return 0;
}

TEST(batches_from_several_threads_do_not_mix)
{
	struct pair pair = pair_open((struct options){ .send_ops = IBV_QP_EX_WITH_RDMA_WRITE });
	struct team *team = new_team(pair.a, IBV_WR_RDMA_WRITE);

	team_start(team, build_and_poll);
	assert_int_equal(team_finish(team), 0);
	expect_each_seen_once(team);
}

static int add_one(void *argument)
{
	struct worker *worker = argument;
	const uint64_t *fetched = (uint64_t *)worker->endpoint->buffer;
	struct ibv_wc wc;

	worker->wr->wr.atomic.compare_add = 1;
	for (int round = 0; round < ROUNDS; round++) {
		check(post(worker));
		check(succeeds(worker->endpoint->send_cq, &wc) && *fetched < TOTAL);
		worker->seen[*fetched]++;
	}
	return 0;
}

TEST(adds_through_different_qps_and_keys_are_atomic)
{
	struct pair first = rc_pair();
	struct team *team = new_team(first.a, IBV_WR_ATOMIC_FETCH_AND_ADD);

	for (size_t i = 1; i < THREADS; i++) {
		struct pair pair = rc_pair();
		struct worker *worker = &team->workers[i];

		worker->endpoint = pair.a;
		worker->wr = new_send(pair.a, IBV_WR_ATOMIC_FETCH_AND_ADD, 0, SMALL_BYTES);
		aim_at(worker->wr, new_mr(pair.b->pd, first.b->buffer, SMALL_BYTES, ACCESS_ALL), 0);
	}
	team_start(team, add_one);
	assert_int_equal(team_finish(team), 0);
	expect_each_seen_once(team);
	assert_int_equal(*(uint64_t *)first.b->buffer, TOTAL);
}

/* The new QP shares the CQs that carry the traffic, so destroying it cleans them. */
static int create_and_destroy(void *argument)
{
	struct worker *worker = argument;
	struct endpoint *endpoint = worker->endpoint;

	for (int round = 0; round < ROUNDS / 10; round++) {
		struct ibv_qp_init_attr init = minimal_qp(endpoint->recv_cq, IBV_QPT_RC);
		struct ibv_pd *pd = ibv_alloc_pd(endpoint->context);

		check(pd);

		struct ibv_mr *mr = ibv_reg_mr(pd, endpoint->buffer, KIB, ACCESS_ALL);
		struct ibv_qp *qp = ibv_create_qp(pd, &init);
		struct ibv_cq *cq = ibv_create_cq(pd->context, 1, NULL, endpoint->channel, 0);

		check(mr && qp && cq);
		check(ibv_resize_cq(endpoint->recv_cq, 100 << round % 4) == 0);
		check(!ibv_destroy_cq(cq) && !ibv_destroy_qp(qp) && !ibv_dereg_mr(mr));
		check(!ibv_dealloc_pd(pd));
	}
	return 0;
}

TEST(objects_come_and_go_and_a_cq_is_resized_while_traffic_flows)
{
	struct pair pair = rc_pair();
	struct team *senders = new_team(pair.a, IBV_WR_SEND_WITH_IMM);
	struct team *receivers = new_team(pair.b, IBV_WR_SEND);
	struct team *churners = new_team(pair.b, IBV_WR_SEND);

	team_start(receivers, receive_and_poll);
	team_start(senders, send_and_poll);
	team_start(churners, create_and_destroy);

	int failures[] = { team_finish(churners), team_finish(senders), team_finish(receivers) };

	for (size_t i = 0; i < COUNT_OF(failures); i++)
		assert_int_equal(failures[i], 0);
	expect_each_seen_once(receivers);
}

static int open_and_close(void *argument)
{
	for (int round = 0; round < 20; round++) {
		struct ibv_device **devices = ibv_get_device_list(NULL);

		check(devices && devices[0]);

		struct ibv_context *context = ibv_open_device(devices[0]);

		ibv_free_device_list(devices);
		check(context);

		struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);

		check(cq && !ibv_destroy_cq(cq) && !ibv_close_device(context));
	}
	return 0;
}

TEST(threads_may_race_to_be_the_first_to_open_and_the_last_to_close)
{
	struct team *team = new_zeroed(sizeof(*team));

	team_start(team, open_and_close);
	assert_int_equal(team_finish(team), 0);
}

/* Arms, polls once more and only then sleeps, as the manual asks. */
static int receive_by_events(void *argument)
{
	struct endpoint *endpoint = ((struct worker *)argument)->endpoint;
	struct ibv_cq *cq = endpoint->recv_cq;
	struct ibv_wc wc;
	void *cq_context;

	for (int received = 0; received < TOTAL;) {
		check(ibv_req_notify_cq(cq, 0) == 0);
		while (ibv_poll_cq(cq, 1, &wc) == 1)
			received++;
		if (received == TOTAL)
			break;
		check(readable_within(endpoint->channel->fd, PATIENCE_MS));
		check(ibv_get_cq_event(endpoint->channel, &cq, &cq_context) == 0);
		ibv_ack_cq_events(cq, 1);
	}
	return 0;
}

TEST(no_event_is_lost_between_arming_and_sleeping)
{
	struct pair pair = pair_open((struct options){ .cqe = TOTAL, .cap.max_recv_wr = TOTAL });
	struct team *senders = new_team(pair.a, IBV_WR_SEND);
	struct worker sleeper = { .endpoint = pair.b };

	post_recvs(pair.b, TOTAL);

	struct background *receiver = background_start(receive_by_events, &sleeper);

	team_start(senders, send_and_poll);

	int sender_failure = team_finish(senders);

	assert_int_equal(background_finish(receiver), 0);
	assert_int_equal(sender_failure, 0);
}

static int write_until_refused(void *argument)
{
	struct worker *worker = argument;
	uint64_t deadline_ns = deadline_after_ms(PATIENCE_MS);
	struct ibv_wc wc = { 0 };

	while (wc.status == IBV_WC_SUCCESS) {
		check(now_ns() < deadline_ns && post(worker));
		check(poll_within(worker->endpoint->send_cq, &wc, PATIENCE_MS));
		(*worker->progress)++;
	}
	return 0;
}

static const struct {
	const char *name;
	bool destroys_qp;
} revocations[] = { { "deregistering", false }, { "destroying the QP", true } };

TEST_EACH(no_write_lands_after_its_target_was_taken_away, revocations)
{
	const uint32_t bytes = 256 * KIB;

	for (int round = 0; round < 10; round++) {
		uint64_t deadline_ns = deadline_after_ms(PATIENCE_MS);
		struct pair pair = pair_create((struct options){ 0 });
		struct worker *writer = new_team(pair.a, IBV_WR_RDMA_WRITE)->workers;

		/* A destroyed QP is silent, and the writer should not wait long to learn that. */
		pair.a->attr.timeout = row->destroys_qp ? 10 : pair.a->attr.timeout;
		pair_connect(pair);
		fill(pair.a->buffer, bytes);
		writer->wr->sg_list[0].length = bytes;

		struct background *thread = background_start(write_until_refused, writer);

		while (*writer->progress <= round && !thread->done && keep_waiting(deadline_ns))
			continue;

		int error = destroy(row->destroys_qp ? (void *)pair.b->qp : pair.b->mr);

		memset(pair.b->buffer, 0, bytes);
		assert_int_equal(background_finish(thread), 0);
		assert_int_equal(error, 0);
		assert_true(all_zero(pair.b->buffer, bytes));
	}
}
