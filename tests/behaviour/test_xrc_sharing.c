/* What XRC shares: domains by file, receive QPs by handle, and one connection among processes. */
#include <glob.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "xrc_fixture.h"

/* A target in another process, which runs the steps that the test sends it. All of it is shared. */
struct remote {
	pid_t pid;
	int file;
	int sockets[2];
	struct endpoint seen; /* Good for aiming at, and its buffer can be read and written. */
	struct ibv_qp qp;
	struct ibv_mr mr;
};

typedef void step_function(struct endpoint *target, uint64_t argument);

struct step {
	step_function *function; /* NULL ends the process, which destroys nothing first. */
	uint64_t argument;
};

static void *new_shared(size_t bytes)
{
	void *pages = new_pages(bytes);

	assert_ptr_equal(mmap(pages, bytes, PROT_READ | PROT_WRITE,
			      MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
			 pages);
	return pages;
}

static void serve_steps(void *argument)
{
	struct remote *remote = argument;
	struct endpoint *target = xrc_target(remote->file);
	struct step step;

	target->buffer = remote->seen.buffer;
	target->mr = new_mr(target->pd, target->buffer, BUFFER_BYTES, ACCESS_ALL);
	remote->seen.attr = target->attr;
	remote->seen.srq_number = target->srq_number;
	remote->qp = *target->qp;
	remote->mr = *target->mr;
	close(remote->sockets[0]);
	while (write(remote->sockets[1], "", 1) == 1 &&
	       read(remote->sockets[1], &step, sizeof(step)) == sizeof(step) && step.function) {
		target->attr = remote->seen.attr;
		step.function(target, step.argument);
	}
}

static void await_step(struct place place, const struct remote *remote)
{
	char done;

	if (read(remote->sockets[0], &done, 1) != 1)
		fail_at(place, "the other process failed");
}

static struct remote *remote_start(int file)
{
	struct remote *remote = new_shared(sizeof(*remote));

	remote->file = file;
	remote->seen = (struct endpoint){ .qp = &remote->qp,
					  .mr = &remote->mr,
					  .buffer = new_shared(BUFFER_BYTES) };
	assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, remote->sockets), 0);

	pid_t pid = start_child(serve_steps, remote);

	remote->pid = pid;
	close(remote->sockets[1]);
	await_step(HERE, remote);
	return remote;
}

static void begin_step(const struct remote *remote, step_function *function, uint64_t argument)
{
	struct step step = { function, argument };

	assert_int_equal(send(remote->sockets[0], &step, sizeof(step), MSG_NOSIGNAL), sizeof(step));
}

#define remote_run(remote, ...) (begin_step(remote, __VA_ARGS__), await_step(HERE, remote))

static void remote_exit(const struct remote *remote)
{
	begin_step(remote, NULL, 0);
	finish_child(remote->pid);
	close(remote->sockets[0]);
}

static void remote_kill(const struct remote *remote)
{
	assert_int_equal(kill(remote->pid, SIGKILL), 0);
	assert_int_equal(waitpid(remote->pid, NULL, 0), remote->pid);
	close(remote->sockets[0]);
}

static void bring_up(struct endpoint *target, uint64_t state)
{
	endpoint_bring_up(target, state);
}

static void move(struct endpoint *target, uint64_t state)
{
	endpoint_move(target, state);
}

static void drop_handle(struct endpoint *target, uint64_t unused)
{
	assert_int_equal(destroy(target->qp), 0);
}

/* Replaces the target's own receive QP. */
static void take_handle(struct endpoint *target, uint64_t number)
{
	drop_handle(target, 0);
	target->qp = own(OBJECT_QP, open_qp(target, number));
}

static void offer_receive(struct endpoint *target, uint64_t id)
{
	post_recv(target, new_recv(target, id, BUFFER_BYTES));
}

static void expect_receive_through(struct endpoint *target, uint64_t qp_number)
{
	assert_int_equal(expect_success(target->recv_cq, 0).qp_num, qp_number);
}

static void expect_own_event(struct endpoint *target, uint64_t event)
{
	expect_qp_event(target, event);
}

static void expect_failure(struct endpoint *target, uint64_t event)
{
	expect_own_event(target, event);
	expect_state(target, IBV_QPS_ERR);
}

static void remote_destroy_and_exit(const struct remote *remote)
{
	remote_run(remote, drop_handle, 0);
	remote_exit(remote);
}

static const struct {
	const char *name;
	void (*leave)(const struct remote *remote);
} departures[] = {
	{ "destroys its handle", remote_destroy_and_exit },
	{ "exits", remote_exit },
	{ "is killed", remote_kill },
};

/* A new sender, connected to the receive QP that @remote made. */
static struct endpoint *connect_to_remote(struct remote *remote)
{
	struct endpoint *sender = pair_of(xrc_sender(), &remote->seen).a;

	remote_run(remote, bring_up, IBV_QPS_RTS);
	endpoint_bring_up(sender, IBV_QPS_RTS);
	return sender;
}

static void expect_message_at(struct endpoint *sender, struct remote *remote, uint32_t bytes)
{
	turn_to(sender, &remote->seen);
	fill(sender->buffer, bytes);
	remote_run(remote, offer_receive, 0);
	perform(sender, new_send(sender, IBV_WR_SEND, 1, bytes));
	remote_run(remote, expect_receive_through, sender->attr.dest_qp_num);
	assert_memory_equal(remote->seen.buffer, sender->buffer, bytes);
}

TEST(open_flags_act_as_they_do_for_a_file)
{
	struct ibv_context *context = new_context();
	int file = new_domain_file();

	expect_refused(open_xrcd(context, file, 0), EAGAIN);

	struct ibv_xrcd *first = own(OBJECT_XRCD, open_xrcd(context, file, O_CREAT | O_EXCL));
	struct ibv_xrcd *second = own(OBJECT_XRCD, open_xrcd(new_context(), file, 0));

	assert_int_equal(destroy(first), 0);
	expect_refused(open_xrcd(context, file, O_CREAT | O_EXCL), EINVAL);
	assert_int_equal(destroy(second), 0);
	expect_refused(open_xrcd(context, file, 0), EAGAIN);
}

TEST(a_domain_needs_an_open_file_or_none)
{
	struct ibv_context *context = new_context();

	expect_refused(open_xrcd(context, INT32_MAX, O_CREAT), EBADF);
	expect_refused(open_xrcd(context, -2, O_CREAT), EBADF);
}

TEST(a_domain_goes_by_inode_and_outlasts_the_descriptor)
{
	int file = new_domain_file();
	struct endpoint *creator = xrc_target(file);
	uint32_t number = creator->qp->qp_num;
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", file);

	int again = open(path, O_RDONLY);
	struct endpoint *stranger = xrc_target(new_domain_file());
	struct endpoint *member = xrc_target(again);

	close(again);
	own(OBJECT_QP, open_qp(member, number));
	expect_refused(open_qp(stranger, number), EINVAL);
}

/* A file system gives the inode number of a removed file to the next, unless it is still held. */
TEST(a_new_file_never_leads_to_the_domain_of_a_removed_one)
{
	struct ibv_context *context = new_context();

	for (int i = 0; i < 4; i++) {
		FILE *file = tmpfile();

		require(file, "cannot make a file");

		struct ibv_xrcd *xrcd = open_xrcd(context, fileno(file), O_CREAT | O_EXCL);

		fclose(file);
		own(OBJECT_XRCD, xrcd);
	}
}

TEST(domains_without_a_file_are_all_different)
{
	struct endpoint *creator = xrc_target(NO_FILE);

	expect_refused(open_qp(xrc_target(NO_FILE), creator->qp->qp_num), EINVAL);
	own(OBJECT_QP, open_qp(creator, creator->qp->qp_num));
}

TEST(a_domain_handle_is_busy_while_its_own_objects_remain)
{
	int file = new_domain_file();
	struct endpoint *creator = xrc_target(file);
	struct endpoint *member = xrc_target(file);

	take_handle(member, creator->qp->qp_num);
	assert_int_equal(destroy(member->srq), 0);
	assert_int_equal(destroy(member->xrcd), EBUSY);
	assert_int_equal(destroy(creator->qp), 0);
	assert_int_equal(destroy(creator->xrcd), EBUSY);
	assert_int_equal(destroy(creator->srq), 0);
	assert_int_equal(destroy(creator->xrcd), 0);
}

TEST(closing_a_context_gives_up_its_handles)
{
	int file = new_domain_file();
	struct endpoint *member = xrc_target(file);
	struct ibv_context *context = new_context();
	struct ibv_xrcd *xrcd = open_xrcd(context, file, 0);

	require(xrcd, "cannot open the domain");

	struct ibv_qp *qp = create_receive_qp(xrcd);

	require(qp, "cannot make the QP");

	uint32_t number = qp->qp_num;

	assert_int_equal(destroy(context), 0);
	expect_refused(open_qp(member, number), EINVAL);
}

TEST(only_a_receive_qp_can_be_opened)
{
	struct pair pair = xrc_pair(NO_FILE);
	struct ibv_qp_open_attr attr = {
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.qp_num = pair.b->qp->qp_num,
		.xrcd = pair.b->xrcd,
		.qp_type = IBV_QPT_RC,
	};

	expect_refused(ibv_open_qp(pair.b->context, &attr), EINVAL);
	expect_refused(open_qp(pair.b, pair.a->qp->qp_num), EINVAL);
	expect_refused(open_qp(pair.b, pair.b->qp->qp_num ^ 0x800000), EINVAL);
	expect_refused(open_qp(pair.b, UINT32_MAX), EINVAL);
}

TEST(a_receive_qp_lasts_until_its_last_handle_goes)
{
	struct pair pair = xrc_pair(NO_FILE);
	uint32_t number = pair.b->qp->qp_num;
	struct ibv_qp *handle = own(OBJECT_QP, open_qp(pair.b, number));

	assert_ptr_not_equal(handle, pair.b->qp);
	assert_ptr_equal(handle->qp_context, pair.b);
	assert_int_equal(handle->qp_num, number);
	assert_int_equal(handle->qp_type, IBV_QPT_XRC_RECV);
	assert_int_equal(destroy(pair.b->qp), 0);
	expect_traffic(pair);
	assert_int_equal(destroy(handle), 0);
	expect_refused(open_qp(pair.b, number), EINVAL);
}

TEST(any_process_with_a_handle_can_connect_query_and_reset)
{
	int file = new_domain_file();
	struct remote *creator = remote_start(file);
	struct pair pair = xrc_pair_create(file);

	take_handle(pair.b, creator->qp.qp_num);
	remote_run(creator, bring_up, IBV_QPS_INIT);
	assert_int_equal(query_qp(pair.b->qp).qp_state, IBV_QPS_INIT);
	pair_connect(pair_of(pair.a, pair.b));
	expect_traffic(pair);
	expect_message_at(pair.a, creator, 100);

	remote_run(creator, move, IBV_QPS_RESET);
	assert_int_equal(query_qp(pair.b->qp).qp_state, IBV_QPS_RESET);
	pair_reconnect(pair);
	expect_traffic(pair);
	expect_message_at(pair.a, creator, 100);
	remote_exit(creator);
}

TEST(a_fault_reaches_every_handle)
{
	int file = new_domain_file();
	struct remote *creator = remote_start(file);
	struct remote *opener = remote_start(file);
	struct endpoint *sender = connect_to_remote(creator);
	struct endpoint *here[] = { xrc_target(file), xrc_target(file) };
	struct endpoint *without_handle = xrc_target(file);

	remote_run(opener, take_handle, creator->qp.qp_num);
	for (size_t i = 0; i < COUNT_OF(here); i++)
		take_handle(here[i], creator->qp.qp_num);
	turn_to(sender, without_handle);

	struct ibv_send_wr *wr = new_send(sender, IBV_WR_RDMA_WRITE, 1, SMALL_BYTES);

	wr->wr.rdma.rkey = ibv_inc_rkey(wr->wr.rdma.rkey);
	expect_outcome(sender, wr, IBV_WC_REM_ACCESS_ERR);
	remote_run(creator, expect_failure, IBV_EVENT_QP_ACCESS_ERR);
	remote_run(opener, expect_failure, IBV_EVENT_QP_ACCESS_ERR);
	for (size_t i = 0; i < COUNT_OF(here); i++)
		expect_failure(here[i], IBV_EVENT_QP_ACCESS_ERR);
	expect_no_event(without_handle->context);
	remote_exit(opener);
	remote_exit(creator);
}

TEST(a_reset_does_not_take_an_event_from_a_handle_that_is_slow)
{
	int file = new_domain_file();
	struct remote *slow = remote_start(file);
	struct pair pair = xrc_pair(file);
	struct ibv_send_wr *wr = new_send(pair.a, IBV_WR_RDMA_WRITE, 1, SMALL_BYTES);

	remote_run(slow, take_handle, pair.b->qp->qp_num);
	assert_int_equal(kill(slow->pid, SIGSTOP), 0);
	assert_int_equal(waitpid(slow->pid, NULL, WUNTRACED), slow->pid);
	wr->wr.rdma.rkey = ibv_inc_rkey(wr->wr.rdma.rkey);
	post_send(pair.a, wr);

	/* No check may fail while the other process is stopped, or it would stay so. */
	readable_within(pair.b->context->async_fd, PATIENCE_MS);

	int error = endpoint_modify(pair.b, IBV_QPS_RESET, 0);

	assert_int_equal(kill(slow->pid, SIGCONT), 0);
	assert_int_equal(error, 0);
	remote_run(slow, expect_own_event, IBV_EVENT_QP_ACCESS_ERR);
	remote_exit(slow);
}

/* On one processor, the thread that is woken is likely to run before the waker goes on. */
static void await_receive_and_exit(struct endpoint *target, uint64_t unused)
{
	struct pollfd channel = { .fd = target->channel->fd, .events = POLLIN };
	cpu_set_t one;
	glob_t threads;

	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	assert_int_equal(glob("/proc/self/task/*", 0, NULL, &threads), 0);
	for (size_t i = 0; i < threads.gl_pathc; i++) {
		pid_t thread = (pid_t)strtol(strrchr(threads.gl_pathv[i], '/') + 1, NULL, 10);

		sched_setaffinity(thread, sizeof(one), &one);
		if (thread != gettid())
			sched_setscheduler(thread, SCHED_IDLE, &(struct sched_param){ 0 });
	}
	arm(target->recv_cq);
	offer_receive(target, 0);
	_exit(poll(&channel, 1, PATIENCE_MS) != 1);
}

TEST(a_process_that_exits_on_its_last_message_leaves_the_connection_sound)
{
	int file = new_domain_file();
	struct pair pair = xrc_pair(file);

	for (int round = 0; round < 3; round++) {
		struct remote *member = remote_start(file);

		begin_step(member, await_receive_and_exit, 0);
		turn_to(pair.a, &member->seen);
		perform(pair.a, new_send(pair.a, IBV_WR_SEND, 1, SMALL_BYTES));
		finish_child(member->pid);
		close(member->sockets[0]);
		expect_traffic(turn_to(pair.a, pair.b));
	}
}

TEST_EACH(a_connection_goes_on_when_the_creator, departures)
{
	int file = new_domain_file();
	struct remote *creator = remote_start(file);
	struct remote *heir = remote_start(file);
	struct endpoint *sender = connect_to_remote(creator);
	struct endpoint *here = xrc_target(file);

	remote_run(heir, take_handle, creator->qp.qp_num);
	expect_message_at(sender, creator, 5000);
	row->leave(creator);
	expect_message_at(sender, heir, 5000);
	expect_transfer(turn_to(sender, here), IBV_WR_RDMA_READ, 5000);

	take_handle(here, creator->qp.qp_num);
	row->leave(heir);
	expect_traffic(turn_to(sender, here));
	expect_unharmed(here);
	expect_traffic(pair_reconnect(turn_to(sender, here)));
}

TEST_EACH(a_receive_qp_ends_when_its_last_holder, departures)
{
	int file = new_domain_file();
	struct remote *creator = remote_start(file);
	struct pair pair = xrc_pair_create(file);

	pair_of(pair.a, &creator->seen);
	remote_run(creator, bring_up, IBV_QPS_RTS);
	lose_patience(pair.a);
	endpoint_bring_up(pair.a, IBV_QPS_RTS);
	row->leave(creator);
	expect_refused(open_qp(pair.b, creator->qp.qp_num), EINVAL);
	expect_unanswered(turn_to(pair.a, pair.b));
}

TEST(a_domain_ends_with_its_last_process)
{
	struct ibv_context *context = new_context();
	int file = new_domain_file();
	struct remote *creator = remote_start(file);

	expect_refused(open_xrcd(context, file, O_CREAT | O_EXCL), EINVAL);
	remote_kill(creator);
	own(OBJECT_XRCD, open_xrcd(context, file, O_CREAT | O_EXCL));
}

TEST(the_srq_of_a_dead_process_is_unknown)
{
	int file = new_domain_file();
	struct remote *member = remote_start(file);
	struct pair pair = xrc_pair(file);

	expect_message_at(pair.a, member, 100);
	remote_kill(member);
	expect_refused(open_qp(pair.b, member->qp.qp_num), EINVAL);
	expect_outcome(pair.a, new_send(pair.a, IBV_WR_RDMA_WRITE, 1, SMALL_BYTES),
		       IBV_WC_REM_INV_REQ_ERR);
	expect_state(pair.b, IBV_QPS_ERR);
}

TEST(an_srq_of_another_process_and_domain_is_refused)
{
	struct remote *stranger = remote_start(NO_FILE);
	struct pair pair = xrc_pair(NO_FILE);

	fill(pair.a->buffer, SMALL_BYTES);
	turn_to(pair.a, &stranger->seen);
	expect_outcome(pair.a, new_send(pair.a, IBV_WR_RDMA_WRITE, 1, SMALL_BYTES),
		       IBV_WC_REM_INV_REQ_ERR);
	expect_failure(pair.b, IBV_EVENT_QP_REQ_ERR);
	assert_true(all_zero(stranger->seen.buffer, SMALL_BYTES));
	remote_exit(stranger);
}

TEST(a_send_waits_for_a_receive_in_another_process)
{
	int file = new_domain_file();
	struct remote *member = remote_start(file);
	struct pair pair = xrc_pair(file);

	turn_to(pair.a, &member->seen);
	post_send(pair.a, new_send(pair.a, IBV_WR_SEND, 0, 5000));
	turn_to(pair.a, pair.b);
	post_recvs(pair.b, 1);
	post_send(pair.a, new_send(pair.a, IBV_WR_SEND, 1, SMALL_BYTES));
	expect_no_wc(pair.b->recv_cq);
	remote_run(member, offer_receive, 0);
	expect_wcs(pair.a->send_cq, 0, 2, IBV_WC_SUCCESS);
	remote_run(member, expect_receive_through, pair.b->qp->qp_num);
	expect_receive_through(pair.b, pair.b->qp->qp_num);
	remote_exit(member);
}

/* Each of MEMBERS processes gets a SEND, a WRITE, a READ of that and an atomic in every round. */
#define MEMBERS 3
#define ROUNDS 10
#define SLOT_BYTES (8 * KIB)
#define WRITTEN (ROUNDS * SLOT_BYTES)
#define COUNTER (2 * WRITTEN)
#define READ_BACK (BUFFER_BYTES / 2)

static uint32_t round_bytes(size_t round)
{
	return round % 2 ? SLOT_BYTES - round : 10 + 100 * round;
}

static void offer_slots(struct endpoint *target, uint64_t unused)
{
	for (size_t round = 0; round < ROUNDS; round++) {
		struct ibv_recv_wr *wr = new_recv(target, round, 0);

		wr->sg_list[0] = sge_in(target->mr, round * SLOT_BYTES, SLOT_BYTES);
		post_recv(target, wr);
	}
}

static void expect_slots_through(struct endpoint *target, uint64_t qp_number)
{
	for (size_t round = 0; round < ROUNDS; round++) {
		struct ibv_wc wc = expect_success(target->recv_cq, round);

		assert_int_equal(wc.qp_num, qp_number);
		assert_int_equal(wc.byte_len, round_bytes(round));
	}
}

static struct ibv_send_wr *new_turn(struct endpoint *sender, enum ibv_wr_opcode opcode,
				    size_t round, size_t member)
{
	struct ibv_send_wr *wr = new_send(sender, opcode, 0, round_bytes(round));
	size_t slot = round * MEMBERS + member;

	wr->sg_list[0].addr += slot * SLOT_BYTES + (returns_data(opcode) ? READ_BACK : 0);
	aim_at(wr, sender->peer->mr, WRITTEN + round * SLOT_BYTES);
	if (is_atomic(opcode)) {
		wr->sg_list[0] = sge_in(sender->mr, BUFFER_BYTES - SMALL_BYTES, SMALL_BYTES);
		wr->wr.atomic.compare_add = 1;
		aim_at(wr, sender->peer->mr, COUNTER);
	}
	return wr;
}

static void check_member(const struct endpoint *sender, const uint8_t *buffer, size_t member)
{
	for (size_t round = 0; round < ROUNDS; round++) {
		const uint8_t *source = sender->buffer + (round * MEMBERS + member) * SLOT_BYTES;
		uint32_t bytes = round_bytes(round);

		assert_memory_equal(buffer + round * SLOT_BYTES, source, bytes);
		assert_memory_equal(buffer + WRITTEN + round * SLOT_BYTES, source, bytes);
		assert_memory_equal(source + READ_BACK, source, bytes);
	}
	assert_int_equal(*(const uint64_t *)(buffer + COUNTER), ROUNDS);
}

TEST(one_list_changes_process_with_every_request)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE,
						      IBV_WR_RDMA_READ,
						      IBV_WR_ATOMIC_FETCH_AND_ADD };
	int file = new_domain_file();
	struct remote *members[MEMBERS];
	struct ibv_send_wr *list = NULL;
	struct ibv_send_wr **link = &list;
	uint64_t count = 0;

	for (size_t member = 0; member < MEMBERS; member++) {
		members[member] = remote_start(file);
		remote_run(members[member], offer_slots, 0);
	}

	struct endpoint *sender = connect_to_remote(members[0]);

	fill(sender->buffer, READ_BACK);
	for (; count < ROUNDS * COUNT_OF(opcodes) * MEMBERS; count++) {
		size_t turn = count / MEMBERS;

		turn_to(sender, &members[count % MEMBERS]->seen);
		*link = new_turn(sender, opcodes[turn % COUNT_OF(opcodes)],
				 turn / COUNT_OF(opcodes), count % MEMBERS);
		(*link)->wr_id = count;
		link = &(*link)->next;
	}
	post_send(sender, list);
	expect_wcs(sender->send_cq, 0, count, IBV_WC_SUCCESS);
	for (size_t member = 0; member < MEMBERS; member++) {
		remote_run(members[member], expect_slots_through, members[0]->qp.qp_num);
		check_member(sender, members[member]->seen.buffer, member);
		remote_exit(members[member]);
	}
}
