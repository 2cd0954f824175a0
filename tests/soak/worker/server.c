/* A link's responder. It checks each message as it comes, and its memory in the end. */
#include <errno.h>
#include <string.h>

#include "../holdings.h"
#include "grant.h"

#define GRH_BYTES 40
#define FIRST_SGE_BYTES 1000
#define NO_RECEIVE UINT32_MAX

static struct server {
	struct end end;
	uint32_t last_link;
	uint32_t messages; /* That the plan has. */
	uint32_t received;
	uint32_t next; /* After the last request that was heard of. */
	uint32_t waiting_count;
	uint32_t waiting[DEPTH]; /* The number of the receive in each slot. */
	bool heard[MAX_REQUESTS];
	uint8_t slots[MAX_SPAN_BYTES];
	struct granted grant;
} servers[WORKERS];

static const struct offer *offer_of(const struct end *end)
{
	return &board->offers[end->peer][worker.seat];
}

static struct answer *answer_of(const struct end *end)
{
	return &board->answers[end->peer][worker.seat];
}

bool server_expects_errors(const struct end *end)
{
	return end->is_draining || offer_of(end)->link != end->link ||
	       board->seats[end->peer].life != end->peer_life || agent_was_killed();
}

static uint8_t *slot_of(struct server *server, uint32_t receive)
{
	return server->slots + (size_t)(receive % DEPTH) * server->end.plan.slot_bytes;
}

static bool post_receive(struct server *server, uint32_t receive)
{
	const struct end *end = &server->end;
	uint64_t slot = (uintptr_t)slot_of(server, receive);
	struct ibv_sge sges[] = {
		{ slot, FIRST_SGE_BYTES, end->mr->lkey },
		{ slot + FIRST_SGE_BYTES, end->plan.slot_bytes - FIRST_SGE_BYTES, end->mr->lkey },
	};
	struct ibv_recv_wr *refused, wr = { ticket_of(end, receive), NULL, sges, ARRAY_SIZE(sges) };

	if (end->srq ? !DONE(ibv_post_srq_recv(end->srq, &wr, &refused))
		     : !DONE(ibv_post_recv(end->qp, &wr, &refused)))
		return false;
	server->waiting[receive % DEPTH] = receive;
	server->waiting_count++;
	return true;
}

static uint32_t count_messages(const struct plan *plan, uint32_t from, uint32_t to)
{
	uint32_t count = 0;

	for (uint32_t n = from; n < to; n++) {
		struct request request = request_of(plan, n);

		count += takes_receive(&request);
	}
	return count;
}

static bool set_up(struct server *server, uint32_t client_qpn)
{
	struct end *end = &server->end;
	struct answer *answer = answer_of(end);

	server->messages = count_messages(&end->plan, 0, end->plan.requests);
	server->received = server->next = server->waiting_count = 0;
	memset(server->heard, 0, sizeof(server->heard));
	if (!end_create_qp(end) || !end_connect(end, client_qpn) ||
	    !grant_create(&server->grant, end) ||
	    !MADE(end->mr = ibv_reg_mr(worker.pd, server->slots, span_of(&end->plan),
				       IBV_ACCESS_LOCAL_WRITE)) ||
	    (end->xrcd && !DONE(ibv_get_srq_num(end->srq, &answer->srqn))))
		return false;
	for (uint32_t receive = 0; receive < DEPTH; receive++) {
		if (!post_receive(server, receive))
			return false;
	}
	answer->qpn = end->qp->qp_num;
	answer->address = server->grant.address;
	answer->rkey = server->grant.rkey;
	answer->received = 0;
	answer->link = end->link;
	return true;
}

static void accept_offer(struct server *server, int peer)
{
	const struct offer *offer = &board->offers[peer][worker.seat];
	uint32_t link = offer->link, client_life = offer->client_life, qpn = offer->qpn;

	if (worker.is_closing || !link || link == server->last_link || offer->era != worker.era ||
	    offer->server_life != worker.life || client_life != board->seats[peer].life ||
	    offer->link != link)
		return;
	server->last_link = link;
	end_begin(&server->end, link, peer, client_life, true);
	if (!set_up(server, qpn)) {
		grant_revoke(&server->grant, &server->end, false);
		end_destroy(&server->end);
	}
}

static void check_order(struct server *server, uint32_t n)
{
	const struct end *end = &server->end;
	const struct plan *plan = &end->plan;
	bool is_ordered = is_lossless(plan) && plan->transport != DC_STREAMS;

	if (server->heard[n])
		fault(end, "doubled completion: the message of request %u", n);
	if (is_ordered && n < server->next)
		fault(end, "the message of request %u came after that of %u", n, server->next - 1);
	/* An unreliable transport goes on after a WRITE that a revoked key has refused. */
	if (is_ordered && count_messages(plan, server->next, n) &&
	    (is_reliable(plan) || !server_expects_errors(end)))
		fault(end, "lost completion: a message before that of request %u", n);
	server->heard[n] = true;
	server->next = n + 1;
}

static void check_message(struct server *server, const uint8_t *slot, const struct ibv_wc *wc)
{
	static uint8_t expected[LARGE_SLOT_BYTES];
	const struct end *end = &server->end;
	uint32_t header_bytes = end->plan.transport == UD ? GRH_BYTES : 0;
	bool has_immediate = wc->wc_flags & IBV_WC_WITH_IMM;
	uint32_t n = wc->imm_data;

	if (!has_immediate)
		memcpy(&n, slot + header_bytes, sizeof(n));

	struct request request = request_of(&end->plan, n);

	if (n >= end->plan.requests || !takes_receive(&request) ||
	    wc->opcode != (is_send(&request) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM) ||
	    has_immediate != (request.opcode != IBV_WR_SEND) ||
	    wc->byte_len != header_bytes + request.length || wc->qp_num != end->qp->qp_num)
		fault(end, "wrong byte: request %u is not opcode %d with %u bytes for QP %#x", n,
		      wc->opcode, wc->byte_len, wc->qp_num);
	if (is_send(&request)) {
		fill_payload(&end->plan, n, expected, request.length);
		expect_bytes(end, n, slot + header_bytes, expected, request.length);
	}
	check_order(server, n);
}

void server_complete(union ticket ticket, const struct ibv_wc *wc)
{
	struct server *server = &servers[ticket.peer];
	struct end *end = &server->end;
	uint32_t receive = ticket.n;

	if (ticket.link != end->link || server->waiting[receive % DEPTH] != receive)
		fault(end, "doubled completion: receive %u of link %u", receive, ticket.link);
	server->waiting[receive % DEPTH] = NO_RECEIVE;
	server->waiting_count--;
	end->progress_ns = clock_now_ns();
	if (wc->status != IBV_WC_SUCCESS) {
		if (!server_expects_errors(end))
			fault(end, "unexcused error: receive %u: %s", receive,
			      ibv_wc_status_str(wc->status));
		return;
	}
	check_message(server, slot_of(server, receive), wc);
	if (!end->is_draining)
		post_receive(server, receive + DEPTH);
	answer_of(end)->received = ++server->received;
}

/* Needs the key, since pages move back without it. */
static void count_pairing(const struct server *server)
{
	const struct end *end = &server->end;
	bool is_fast = board->seats[worker.seat].has_fast_memory;
	bool from_moved = offer_of(end)->is_moved;
	bool to_moved = is_fast && is_moved(server->grant.arena + span_of(&end->plan) / 2);

	if (from_moved && to_moved && end->peer != worker.seat)
		board->audits_by_pairing[MOVED_TO_MOVED][end->plan.carrier]++;
	else if (from_moved && !is_fast)
		board->audits_by_pairing[MOVED_TO_ORDINARY][end->plan.carrier]++;
	else if (to_moved && !board->seats[end->peer].has_fast_memory)
		board->audits_by_pairing[ORDINARY_TO_MOVED][end->plan.carrier]++;
}

/* The key goes first, while requests may still be arriving. */
static void conclude(struct server *server, bool is_audit)
{
	struct end *end = &server->end;
	const struct plan *plan = &end->plan;
	uint32_t expected = offer_of(end)->checksum;

	/* The checksum is this link's only if the offer still stands. */
	is_audit = is_audit && !server_expects_errors(end);
	answer_of(end)->ended_link = end->link;

	bool is_whole = is_audit && is_lossless(plan);

	if (is_whole && plan->transport != UD)
		count_pairing(server);

	uint32_t checksum = grant_revoke(&server->grant, end, is_whole);

	if (is_whole && checksum != expected && !agent_was_killed())
		fault(end, "wrong byte: the memory's checksum is %08x, not %08x", checksum,
		      expected);
	if (is_whole || (is_audit && server->received))
		board->audits_by_transport[plan->transport][plan->carrier]++;
	if (is_whole && plan->transport != UD)
		board->audits_by_key[plan->key][plan->carrier]++;
	if (end->srq)
		end_destroy(end);
	else
		end_flush(end);
}

bool server_turn(int peer)
{
	struct server *server = &servers[peer];
	struct end *end = &server->end;
	const struct plan *plan = &end->plan;

	if (!end->link) {
		accept_offer(server, peer);
	} else if (end->is_draining) {
		if (!server->waiting_count)
			end_destroy(end);
	} else if (server_expects_errors(end) ||
		   (plan->ending == SERVER_REVOKES && offer_of(end)->posted > plan->cut_after)) {
		conclude(server, false);
	} else if (offer_of(end)->finished_link == end->link &&
		   (server->received == server->messages || !is_lossless(plan))) {
		conclude(server, true);
	}
	if (end->link && end_is_stuck(end))
		fault(end, "hang, or lost completion: %u of %u messages came, %u receives wait%s",
		      server->received, server->messages, server->waiting_count,
		      end->is_draining ? " to be flushed" : "");
	return end->link;
}

void servers_forget(void)
{
	memset(servers, 0, sizeof(servers));
}
