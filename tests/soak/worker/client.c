/* A link's requester. It keeps a model of the server's memory, which every fetch must match. */
#include <errno.h>
#include <isa-l/crc.h>
#include <string.h>

#include "../holdings.h"
#include "worker.h"

#define LONG_COPY_BYTES 4096
#define COPY_NS (20 * NS_PER_US) /* About, with the mapping of its pages. */

static struct client {
	struct end end;
	bool is_connected, has_failed;
	uint32_t posted, completed, messages;
	uint8_t slots[MAX_SPAN_BYTES];
	uint8_t model[MAX_SPAN_BYTES];
	uint64_t old_words[DEPTH]; /* What each slot's atomic must return. */
} clients[WORKERS];

static struct offer *offer_of(const struct client *client)
{
	return &board->offers[worker.seat][client->end.peer];
}

static const struct answer *answer_of(const struct client *client)
{
	return &board->answers[worker.seat][client->end.peer];
}

static bool server_has_gone(const struct client *client)
{
	const struct end *end = &client->end;

	return answer_of(client)->ended_link == end->link ||
	       board->seats[end->peer].life != end->peer_life || agent_was_killed();
}

static void quit(struct client *client)
{
	offer_of(client)->link = 0;
	end_destroy(&client->end);
}

static void make_offer(struct client *client, int peer)
{
	struct end *end = &client->end;
	uint32_t life = board->seats[peer].life;

	if (worker.is_closing || agent_was_killed() || board->seats[peer].ready_life != life)
		return;
	end_begin(end, ++board->links, peer, life, false);
	client->is_connected = client->has_failed = false;
	client->posted = client->completed = client->messages = 0;
	if (!end_create_qp(end) ||
	    !MADE(end->mr = ibv_reg_mr(worker.pd, client->slots, span_of(&end->plan),
				       IBV_ACCESS_LOCAL_WRITE))) {
		quit(client);
		return;
	}
	fill_payload(&end->plan, MAX_REQUESTS, client->model, span_of(&end->plan));

	struct offer *offer = offer_of(client);

	offer->link = 0;
	offer->client_life = worker.life;
	offer->server_life = life;
	offer->era = worker.era;
	offer->qpn = end->qp->qp_num;
	offer->posted = 0;
	offer->link = end->link;
}

static void build_operation(struct ibv_qp_ex *qp, const struct ibv_send_wr *wr)
{
	const __auto_type rdma = wr->wr.rdma;
	const __auto_type atomic = wr->wr.atomic;

	if (wr->opcode == IBV_WR_SEND)
		ibv_wr_send(qp);
	else if (wr->opcode == IBV_WR_SEND_WITH_IMM)
		ibv_wr_send_imm(qp, wr->imm_data);
	else if (wr->opcode == IBV_WR_RDMA_WRITE)
		ibv_wr_rdma_write(qp, rdma.rkey, rdma.remote_addr);
	else if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		ibv_wr_rdma_write_imm(qp, rdma.rkey, rdma.remote_addr, wr->imm_data);
	else if (wr->opcode == IBV_WR_RDMA_READ)
		ibv_wr_rdma_read(qp, rdma.rkey, rdma.remote_addr);
	else if (wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		ibv_wr_atomic_fetch_add(qp, atomic.rkey, atomic.remote_addr, atomic.compare_add);
	else
		ibv_wr_atomic_cmp_swp(qp, atomic.rkey, atomic.remote_addr, atomic.compare_add,
				      atomic.swap);
}

static int post_by_builders(const struct client *client, const struct request *request,
			    const struct ibv_send_wr *wr)
{
	const struct end *end = &client->end;
	const struct answer *answer = answer_of(client);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);

	ibv_wr_start(qp);
	qp->wr_id = wr->wr_id;
	qp->wr_flags = wr->send_flags & ~IBV_SEND_INLINE;
	build_operation(qp, wr);
	if (end->plan.transport == UD)
		ibv_wr_set_ud_addr(qp, worker.ah, answer->qpn, qkey_of(end));
	else if (end->plan.transport == XRC)
		ibv_wr_set_xrc_srqn(qp, answer->srqn);
	else if (end->plan.transport == DC)
		mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), worker.ah, answer->qpn,
				      end->plan.seed);
	else if (end->plan.transport == DC_STREAMS)
		mlx5dv_wr_set_dc_addr_stream(mlx5dv_qp_ex_from_ibv_qp_ex(qp), worker.ah,
					     answer->qpn, end->plan.seed, request->stream);
	if (wr->send_flags & IBV_SEND_INLINE)
		ibv_wr_set_inline_data(qp, address_to_pointer(wr->sg_list->addr), request->length);
	else
		ibv_wr_set_sge_list(qp, wr->num_sge, wr->sg_list);
	return ibv_wr_complete(qp);
}

/* Sets the operands of @wr. Half the comparisons fail. */
static void model_atomic(struct client *client, const struct request *request,
			 struct ibv_send_wr *wr)
{
	uint64_t word;

	memcpy(&word, client->model + request->offset, sizeof(word));
	client->old_words[client->posted % DEPTH] = word;
	if (request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr->wr.atomic.compare_add = request->operand;
		word += request->operand;
	} else {
		wr->wr.atomic.compare_add = word + request->operand % 2;
		wr->wr.atomic.swap = request->operand;
		word = request->operand % 2 ? word : request->operand;
	}
	memcpy(client->model + request->offset, &word, sizeof(word));
}

/* Obeys ORDER_STOP_IN_COPY, if the request that is about to be posted suits it. */
static void consider_stopping(const struct end *end, const struct request *request)
{
	struct seat *seat = &board->seats[worker.seat];
	struct itimerspec soon = { .it_value.tv_nsec = 1 + request->operand % COPY_NS };

	if (seat->order != ORDER_STOP_IN_COPY || request->length <= LONG_COPY_BYTES ||
	    end->peer == worker.seat || !board->seats[end->peer].has_fast_memory)
		return;
	seat->order = ORDER_NONE;
	timer_settime(worker.stopper, 0, &soon, NULL);
}

static bool post(struct client *client, const struct request *request)
{
	const struct end *end = &client->end;
	const struct answer *answer = answer_of(client);
	uint8_t *bytes = client->slots + request->offset;
	uint32_t lkey = request->from_null_region ? worker.null_mr->lkey : end->mr->lkey;
	uint32_t first = request->first_sge_bytes;
	struct ibv_sge sges[] = { { (uintptr_t)bytes, first, lkey },
				  { (uintptr_t)bytes + first, request->length - first, lkey } };
	struct ibv_send_wr *refused, wr = {
		.wr_id = ticket_of(end, client->posted),
		.sg_list = sges,
		.num_sge = first < request->length ? 2 : 1,
		.opcode = request->opcode,
		.send_flags = request->flags,
		.imm_data = client->posted,
		.wr.rdma = { answer->address + request->offset, answer->rkey },
		.qp_type.xrc.remote_srqn = answer->srqn,
	};

	/* For a fetch, this is what must be overwritten. */
	fill_payload(&end->plan, client->posted, bytes, request->length);
	if (end->plan.transport == UD) {
		wr.wr.ud.ah = worker.ah;
		wr.wr.ud.remote_qpn = answer->qpn;
		wr.wr.ud.remote_qkey = qkey_of(end);
	} else if (is_atomic(request)) {
		wr.wr.atomic.rkey = answer->rkey;
		model_atomic(client, request, &wr);
	} else if (request->from_null_region) {
		memset(client->model + request->offset, 0, request->length);
	} else if (!is_send(request) && !is_fetch(request)) {
		memcpy(client->model + request->offset, bytes, request->length);
	}
	consider_stopping(end, request);
	if (end->plan.uses_builders)
		return DONE(post_by_builders(client, request, &wr));
	return DONE(ibv_post_send(end->qp, &wr, &refused));
}

static void post_more(struct client *client)
{
	const struct plan *plan = &client->end.plan;

	while (client->posted < plan->requests && client->posted - client->completed < DEPTH) {
		struct request request = request_of(plan, client->posted);

		if (!is_reliable(plan) && is_lossless(plan) && takes_receive(&request) &&
		    client->messages - answer_of(client)->received == DEPTH)
			return;
		if (!post(client, &request))
			return;
		client->messages += takes_receive(&request);
		offer_of(client)->posted = ++client->posted;
	}
}

/* The first signalled request that has not completed, or the next to be posted. */
static uint32_t next_due(const struct client *client)
{
	uint32_t n = client->completed;

	while (n < client->posted && !(request_of(&client->end.plan, n).flags & IBV_SEND_SIGNALED))
		n++;
	return n;
}

static void check_success(struct client *client, uint32_t n)
{
	struct request request = request_of(&client->end.plan, n);
	const void *expected = client->model + request.offset;

	if (is_atomic(&request))
		expected = &client->old_words[n % DEPTH];
	if (is_fetch(&request))
		expect_bytes(&client->end, n, client->slots + request.offset, expected,
			     request.length);
	board->requests++;
	board->bytes += request.length;
}

static void check_error(struct client *client, uint32_t n, enum ibv_wc_status status)
{
	struct end *end = &client->end;

	if (!client->has_failed && !server_has_gone(client) &&
	    !(end->plan.is_impatient && status == IBV_WC_RETRY_EXC_ERR))
		fault(end, "unexcused error: request %u: %s", n, ibv_wc_status_str(status));
	board->excused_errors++;
	offer_of(client)->link = 0;
	client->has_failed = true;
}

void client_complete(union ticket ticket, const struct ibv_wc *wc)
{
	struct client *client = &clients[ticket.peer];
	struct end *end = &client->end;
	uint32_t n = ticket.n;

	if (ticket.link != end->link || n < client->completed || n >= client->posted)
		fault(end, "doubled completion: request %u of link %u", n, ticket.link);

	uint32_t due = next_due(client);

	if (n > due)
		fault(end, "lost completion: request %u, before %u", due, n);
	if (wc->status != IBV_WC_SUCCESS)
		check_error(client, n, wc->status);
	else if (n < due)
		fault(end, "doubled completion: request %u asked for none", n);
	for (; client->completed <= n; client->completed++) {
		if (wc->status == IBV_WC_SUCCESS)
			check_success(client, client->completed);
	}
	end->progress_ns = clock_now_ns();
}

static void finish(struct client *client)
{
	struct offer *offer = offer_of(client);

	if (offer->finished_link == client->end.link)
		return;
	offer->checksum = crc32_gzip_refl(0, client->model, span_of(&client->end.plan));
	offer->is_moved = board->seats[worker.seat].has_fast_memory &&
			  is_moved(client->slots + span_of(&client->end.plan) / 2);
	offer->finished_link = client->end.link;
}

static void drive(struct client *client)
{
	struct end *end = &client->end;
	bool is_owed = next_due(client) < client->posted;

	if (client->has_failed || server_has_gone(client)) {
		/* An impatient one waits until its requests fail by themselves. */
		if (!is_owed)
			quit(client);
		else if (!end->is_draining && !end->plan.is_impatient)
			end_flush(end);
	} else if (client->completed == end->plan.requests) {
		finish(client);
	} else {
		post_more(client);
		if (end->plan.ending == CLIENT_VANISHES && client->posted >= end->plan.cut_after)
			quit(client);
	}
}

bool client_turn(int peer)
{
	struct client *client = &clients[peer];
	struct end *end = &client->end;

	if (!end->link) {
		make_offer(client, peer);
		return end->link;
	}
	if (!client->is_connected && answer_of(client)->link == end->link)
		client->is_connected = end_connect(end, answer_of(client)->qpn);
	if (client->is_connected)
		drive(client);
	else if (server_has_gone(client) || worker.is_closing)
		quit(client);
	if (end->link && end_is_stuck(end))
		fault(end, "hang, or lost completion: %u of %u requests posted, %u completed%s",
		      client->posted, end->plan.requests, client->completed,
		      server_has_gone(client) ? "; the server has gone" : "");
	return end->link;
}

void clients_forget(void)
{
	memset(clients, 0, sizeof(clients));
}
