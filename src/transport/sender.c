#include "transport/sender.h"

#include "device/diagnosis.h"
#include "device/tally.h"
#include "transport/initiator.h"
#include "transport/segmenter.h"

/* Once the depth of READs is full, this share of it is left to end, and refilled in one train. */
#define REFILL_SHARE 4

/* As cards do, it will not take a timeout shorter than a peer may need: here, to be scheduled. */
#define TIMEOUT_CODE_MIN 12

/* At least, however slow a busy host has made the round trip look. */
#define PROBES_PER_TIMEOUT 4

#define PROBE_MAX_NS (256 * NS_PER_MS)
#define PROBE_DOUBLINGS_MAX 8
#define UNPATCHED_GAPS 8
#define RNR_TIMER_MASK 0x1f

static bool is_fetch(const struct wqe *wqe)
{
	return wqe->op->fetches || wqe->op->is_atomic;
}

static uint32_t fetch_depth(const struct qp *qp)
{
	return min_u64(qp->attr.max_rd_atomic, MAX_RD_ATOMIC);
}

static struct wqe *head_wqe(const struct qp *qp)
{
	return sq_wqe(&qp->sq, qp->sq.next);
}

static void go_back(struct qp *qp, enum sender_mode mode)
{
	struct sender *sender = &qp->connection->sender;

	sender->next_psn = sender->unacknowledged_psn;
	sender->position = qp->sq.next;
	sender->position_psn = sender->head_psn;
	sender->fetch_count = 0;
	sender->early_parts = 0;
	sender->timed_ns = 0;
	sender->is_blocked = false;
	sender->mode = mode;
}

/* The first PSN is known only from RTS on. */
static struct sender *ready_sender(struct qp *qp)
{
	struct sender *sender = &qp->connection->sender;

	if (unlikely(!sender->is_ready)) {
		sender->is_ready = true;
		sender->head_psn = qp->attr.sq_psn;
		sender->unacknowledged_psn = sender->head_psn;
		sender->furthest_psn = sender->head_psn;
		go_back(qp, SENDER_FLOWING);
	}
	/* Requests that stay at home complete without it. */
	if (!qp->sq.begun)
		sender->position = qp->sq.next;
	return sender;
}

static bool is_sending(const struct qp *qp)
{
	return qp->attr.qp_state == IBV_QPS_RTS || qp->attr.qp_state == IBV_QPS_SQD;
}

/*
 * A responder may have less room than max_rd_atomic says, and a card gets away with that while the
 * program posts few READs. So each early part takes the place of a fetch that a card would have
 * sent by now: one in the row that comes next.
 */
static bool has_room_for_fetch(const struct qp *qp)
{
	const struct sender *sender = &qp->connection->sender;

	if (sender->awaits_refill || sender->fetch_count >= fetch_depth(qp) ||
	    sender->early_parts >= qp->sq.posted - sender->position)
		return false;
	for (uint32_t i = 1; i <= sender->early_parts; i++) {
		const struct wqe *wqe = sq_wqe(&qp->sq, sender->position + i);

		if (!is_fetch(wqe) || (wqe->flags & IBV_SEND_FENCE))
			return false;
	}
	return true;
}

bool sender_has_work(struct qp *qp)
{
	if (!is_sending(qp))
		return false;

	const struct sender *sender = ready_sender(qp);
	uint32_t end =
		qp->attr.qp_state == IBV_QPS_SQD ? qp->sq.next + qp->sq.begun : qp->sq.posted;

	if (sender->position == end || sender->is_blocked ||
	    sender->mode == SENDER_AWAITING_RECEIVE ||
	    (sender_sends_one(sender) && sender->next_psn != sender->unacknowledged_psn))
		return false;

	const struct wqe *wqe = sq_wqe(&qp->sq, sender->position);
	bool is_under_way = sender->next_psn != sender->position_psn;

	if (sq_holds_at_home(&qp->sq, wqe) ||
	    (qp->connection->is_initiator && !initiator_continues(qp, wqe)))
		return false;
	if (!sender->fetch_count)
		return true;
	if ((wqe->flags & IBV_SEND_FENCE) && !is_under_way)
		return false;
	return !is_fetch(wqe) || has_room_for_fetch(qp);
}

static bool patch_has_failed(const struct sender *sender)
{
	return sender->has_patched && sender->unacknowledged_psn == sender->patch_end_psn &&
	       sender->patch_end_psn != sender->furthest_psn;
}

static rarely_called void note_repeat(struct qp *qp, uint32_t count)
{
	struct sender *sender = &qp->connection->sender;

	tally_retries(qp, RETRY_PACKET, min_u64(count, sender->furthest_psn - sender->next_psn));
	if (patch_has_failed(sender)) {
		sender->unpatched_gaps = UNPATCHED_GAPS;
		sender->feedback.went_back = true;
	}
	sender->has_patched = sender->mode == SENDER_PATCHING;
	sender->patch_end_psn = sender->next_psn + count;
}

static void note_sent(struct workspace *workspace, struct qp *qp, uint32_t count, uint32_t total)
{
	struct sender *sender = &qp->connection->sender;

	if (sender->next_psn == sender->furthest_psn && !sender->timed_ns) {
		sender->timed_psn = sender->next_psn + count - 1;
		sender->timed_ns = workspace->now_ns;
	}
	if (unlikely(sender->next_psn != sender->furthest_psn))
		note_repeat(qp, count);
	sender->next_psn += count;
	if (psn_before(sender->furthest_psn, sender->next_psn))
		sender->furthest_psn = sender->next_psn;
	qp->sq.begun = max_u64(qp->sq.begun, sender->position - qp->sq.next + 1);
	qp->connection->has_replied = true;
	if (sender->next_psn - sender->position_psn == total) {
		sender->position++;
		sender->position_psn = sender->next_psn;
	}
}

static void begin_fetch(struct qp *qp)
{
	struct sender *sender = &qp->connection->sender;

	sender->fetch_ends[sender->fetch_count++] = sender->next_psn;
	sender->early_parts += sender->next_psn != sender->position_psn;
	sender->awaits_refill = sender->fetch_count >= fetch_depth(qp);
}

static void end_fetch(struct qp *qp, bool ends_request)
{
	struct sender *sender = &qp->connection->sender;

	sender->early_parts -= !ends_request;
	memmove(sender->fetch_ends, sender->fetch_ends + 1,
		--sender->fetch_count * sizeof(sender->fetch_ends[0]));
	if (sender->fetch_count + fetch_depth(qp) / REFILL_SHARE <= fetch_depth(qp))
		sender->awaits_refill = false;
}

/* Whether a request comes next that will be sent without waiting for those before it. */
static bool is_followed(const struct qp *qp)
{
	uint32_t position = qp->connection->sender.position + 1;

	if (position == qp->sq.posted || qp->attr.qp_state != IBV_QPS_RTS ||
	    qp->connection->is_initiator)
		return false;

	const struct wqe *next = sq_wqe(&qp->sq, position);

	return !is_fetch(next) && !(next->flags & IBV_SEND_FENCE) &&
	       !sq_holds_at_home(&qp->sq, next);
}

/* A message that takes a receive always does: its receiver may go as soon as it has it. */
static bool wants_ack(const struct qp *qp, uint32_t count, bool is_last, uint32_t ack_packets)
{
	const struct sender *sender = &qp->connection->sender;

	return sender->next_psn % ack_packets + count >= ack_packets ||
	       (is_last &&
		(sq_wqe(&qp->sq, sender->position)->op->takes_receive || !is_followed(qp)));
}

/* Sends from one request, and returns how many packets that was worth. */
static uint32_t send_some(struct workspace *workspace, struct qp *qp, uint32_t limit,
			  uint32_t ack_packets)
{
	struct sender *sender = &qp->connection->sender;
	struct wqe *wqe = sq_wqe(&qp->sq, sender->position);
	uint32_t total = qp_packets(qp, wqe->length);
	uint32_t first = sender->next_psn - sender->position_psn;
	uint32_t part = min_u64(READ_PART_PACKETS, BOUNCE_BYTES / qp_mtu_bytes(qp));
	/* A part that is asked for again must end where it did, unless the responder knows it. */
	bool takes_part =
		is_fetch(wqe) && !(sender->mode == SENDER_PATCHING && sender->is_fetch_done);
	uint32_t count =
		min_u64(total - first, takes_part ? part - first % part : min_u64(limit, part));
	enum ibv_wc_status status =
		is_fetch(wqe) ? segment_fetch(workspace, qp, wqe, first, count, sender->next_psn)
			      : segment_message(
					workspace, qp, wqe, first, count, sender->next_psn,
					wants_ack(qp, count, first + count == total, ack_packets));

	if (status && sender->position == qp->sq.next) {
		requester_complete(qp, status);
	} else if (status) {
		sender->is_blocked = true;
	} else {
		note_sent(workspace, qp, count, total);
		if (is_fetch(wqe))
			begin_fetch(qp);
	}
	return count;
}

void sender_send(struct workspace *workspace, struct qp *qp, struct turn turn)
{
	for (uint32_t sent = 0; sent < turn.packets && sender_has_work(qp);)
		sent += send_some(workspace, qp, turn.packets - sent, turn.ack_packets);
}

/* Here head_psn is sq_psn, and next_psn only counts the packets of the oldest request. */
void sender_send_unreliable(struct workspace *workspace, struct qp *qp, struct attempt *attempt)
{
	struct sender *sender = &qp->connection->sender;
	struct wqe *wqe = head_wqe(qp);
	uint32_t total = qp_packets(qp, wqe->length);
	uint32_t first = qp->sq.begun ? sender->next_psn : 0;
	uint32_t count = min_u64(total - first, BOUNCE_BYTES / qp_mtu_bytes(qp));

	attempt->failure =
		segment_message(workspace, qp, wqe, first, count, qp->attr.sq_psn + first, false);
	sender->next_psn = first + count;
	qp->sq.begun = 1;
	attempt->done = !attempt->failure && sender->next_psn == total;
	if (attempt->done || attempt->failure)
		qp->attr.sq_psn = (qp->attr.sq_psn + sender->next_psn) & PSN_MASK;
}

/* Everything before @psn, which lies within the oldest request or at its end, has arrived. */
static void make_progress(struct workspace *workspace, struct qp *qp, uint32_t psn)
{
	struct sender *sender = &qp->connection->sender;
	bool ends_request = psn - sender->head_psn == qp_packets(qp, head_wqe(qp)->length);

	sender->feedback.acknowledged += psn - sender->unacknowledged_psn;
	if (sender->timed_ns && psn_before(sender->timed_psn, psn)) {
		sender->feedback.round_trip_ns = 1 + workspace->now_ns - sender->timed_ns;
		sender->timed_ns = 0;
	}
	sender->unacknowledged_psn = psn;
	sender->mode = SENDER_FLOWING;
	sender->is_blocked = false;
	sender->retries_used = 0;
	sender->rnr_retries_used = 0;
	sender->probes_sent = 0;
	sender->deadline_ns = 0;
	sender->probe_ns = 0;
	if (sender->fetch_count && sender->fetch_ends[0] == psn)
		end_fetch(qp, ends_request);
	if (ends_request) {
		sender->head_psn = psn;
		qp->attr.sq_psn = psn & PSN_MASK;
		requester_complete(qp, IBV_WC_SUCCESS);
	}
	/* What it was about to send again had arrived after all. */
	if (psn_before(sender->next_psn, psn))
		go_back(qp, SENDER_FLOWING);
}

/* Acknowledges the packets before @psn. False if a READ or atomic among them lacks its data. */
static bool acknowledge(struct workspace *workspace, struct qp *qp, uint32_t psn)
{
	struct sender *sender = &qp->connection->sender;

	while (sender->unacknowledged_psn != psn) {
		uint32_t end_psn = sender->head_psn + qp_packets(qp, head_wqe(qp)->length);

		if (is_fetch(head_wqe(qp)))
			return false;
		make_progress(workspace, qp, psn_before(psn, end_psn) ? psn : end_psn);
	}
	return true;
}

static void start_over(struct qp *qp, enum sender_mode mode)
{
	qp->connection->sender.deadline_ns = 0;
	qp->connection->sender.probe_ns = 0;
	go_back(qp, mode);
}

/* Soft-RoCE follows an RNR NAK with a sequence NAK, which must not cut the wait short. */
static rarely_called void on_gap(struct qp *qp, bool is_fetch_done)
{
	struct sender *sender = &qp->connection->sender;

	if (sender->mode != SENDER_FLOWING)
		return;

	bool patches =
		qp->transport == IBV_QPT_RC && !sender->unpatched_gaps && !patch_has_failed(sender);

	sender->unpatched_gaps -= !!sender->unpatched_gaps;
	sender->is_fetch_done = is_fetch_done;
	sender->feedback.saw_gap = true;
	sender->feedback.went_back |= !patches;
	start_over(qp, patches ? SENDER_PATCHING : SENDER_RECOVERING);
}

static rarely_called void on_rnr(struct workspace *workspace, struct qp *qp, uint8_t timer_code)
{
	struct sender *sender = &qp->connection->sender;

	if (sender->mode == SENDER_AWAITING_RECEIVE)
		return;
	if (qp->attr.rnr_retry != RNR_RETRY_FOR_EVER &&
	    sender->rnr_retries_used++ >= qp->attr.rnr_retry &&
	    !diagnose_patience(qp, IBV_WC_RNR_RETRY_EXC_ERR)) {
		requester_complete(qp, IBV_WC_RNR_RETRY_EXC_ERR);
		return;
	}
	tally_retries(qp, RETRY_RNR, 1);
	start_over(qp, SENDER_AWAITING_RECEIVE);
	sender->retries_used = 0;
	sender->probes_sent = 0;
	sender->deadline_ns = workspace->now_ns + rnr_delay_ns(timer_code);
}

static enum ibv_wc_status status_of_nak(uint8_t syndrome)
{
	switch (syndrome) {
	case SYNDROME_INVALID_REQUEST:
		return IBV_WC_REM_INV_REQ_ERR;
	case SYNDROME_ACCESS_ERROR:
		return IBV_WC_REM_ACCESS_ERR;
	case SYNDROME_OPERATION_ERROR:
		return IBV_WC_REM_OP_ERR;
	default:
		return IBV_WC_SUCCESS;
	}
}

static enum drop_reason on_acknowledgement(struct workspace *workspace, struct qp *qp,
					   uint8_t syndrome, uint32_t psn)
{
	struct sender *sender = &qp->connection->sender;
	uint8_t kind = syndrome & SYNDROME_KIND_MASK;
	enum ibv_wc_status fatal = status_of_nak(syndrome);

	if (kind != SYNDROME_ACK && kind != SYNDROME_RNR && syndrome != SYNDROME_SEQUENCE_ERROR &&
	    !fatal)
		return DROP_STRAY_RESPONSE;

	bool is_whole = acknowledge(workspace, qp, psn + (kind == SYNDROME_ACK));

	if (fatal && psn - sender->head_psn < qp_packets(qp, head_wqe(qp)->length))
		requester_complete(qp, fatal);
	else if (kind == SYNDROME_RNR && is_whole)
		on_rnr(workspace, qp, syndrome & RNR_TIMER_MASK);
	/* Soft-RoCE's ACK of a duplicate can bear the PSN of an atomic that is yet unanswered. */
	else if (kind != SYNDROME_ACK || (!is_whole && psn != sender->unacknowledged_psn))
		on_gap(qp, false);
	return DROP_NONE;
}

out_of_line bool sender_commit(struct workspace *workspace, struct qp *qp)
{
	struct stage stage = workspace->stage;

	workspace->stage.bytes = 0;

	struct part part = {
		.offset = stage.offset,
		.bytes = stage.bytes,
		.unfinished = &qp->connection->sender.unfinished,
	};
	enum ibv_wc_status status = request_move(workspace, qp, head_wqe(qp), part);

	if (status)
		requester_complete(qp, status);
	return !status;
}

/* Soft-RoCE goes on with Middle or Last after a repeated request, so only the PSN places data. */
static enum ibv_wc_status take_data(struct workspace *workspace, struct qp *qp,
				    const struct packet *packet, uint32_t index)
{
	const struct wqe *wqe = head_wqe(qp);
	bool wants_value = wqe->op->remote_access == IBV_ACCESS_REMOTE_ATOMIC;
	uint32_t offset = index * qp_mtu_bytes(qp);
	uint32_t bytes = wqe->op->is_atomic ? 0 : min_u64(wqe->length - offset, qp_mtu_bytes(qp));
	struct packet data = *packet;

	if (!is_fetch(wqe) || wants_value != (packet_operation(packet) == PACKET_ATOMIC_ACK))
		return IBV_WC_BAD_RESP_ERR;
	if (packet->payload_bytes != bytes)
		return IBV_WC_LOC_LEN_ERR;
	if (wants_value) {
		data.payload = (const uint8_t *)&packet->operand;
		data.payload_bytes = ATOMIC_BYTES;
	}
	workspace_stage(workspace, &data, offset);
	return IBV_WC_SUCCESS;
}

enum drop_reason sender_on_response(struct workspace *workspace, struct qp *qp,
				    const struct packet *packet)
{
	if (!is_sending(qp))
		return DROP_WRONG_STATE;

	struct sender *sender = ready_sender(qp);
	uint32_t psn =
		sender->unacknowledged_psn + psn_diff(packet->psn, sender->unacknowledged_psn);

	if (psn_before(psn, sender->unacknowledged_psn) || !psn_before(psn, sender->furthest_psn))
		return DROP_STRAY_RESPONSE;
	if (packet_operation(packet) == PACKET_ACK)
		return on_acknowledgement(workspace, qp, packet->syndrome, psn);
	if (!acknowledge(workspace, qp, psn)) {
		on_gap(qp, true);
		return DROP_OUT_OF_ORDER;
	}

	uint32_t index = psn - sender->head_psn;
	bool is_last = index + 1 == qp_packets(qp, head_wqe(qp)->length);
	enum ibv_wc_status status = take_data(workspace, qp, packet, index);

	if (status) {
		workspace->stage.bytes = 0;
		requester_complete(qp, status);
	} else if (!is_last || sender_commit(workspace, qp)) {
		make_progress(workspace, qp, psn + 1);
	}
	return DROP_NONE;
}

uint32_t sender_on_stretch(struct workspace *workspace, struct qp *qp, struct stretch stretch)
{
	struct sender *sender = &qp->connection->sender;
	uint32_t psn = sender->unacknowledged_psn;

	/* Only within the part that has been asked for, and short of its last packet. */
	if (!sender->fetch_count)
		return 0;
	stretch.count = min_u64(stretch.count, sender->fetch_ends[0] - psn - 1);

	uint32_t count = workspace_stage_stretch(workspace, stretch);

	if (count)
		make_progress(workspace, qp, psn + count);
	return count;
}

uint64_t sender_plan(struct qp *qp, uint64_t now_ns)
{
	struct sender *sender = &qp->connection->sender;

	if (!is_sending(qp) || !transport_is_reliable(qp->transport))
		return NEVER_NS;
	if (sender->mode == SENDER_AWAITING_RECEIVE)
		return sender->deadline_ns;
	/* Waiting for a turn is not waiting for the peer. */
	if (sender->next_psn == sender->unacknowledged_psn) {
		sender->deadline_ns = 0;
		sender->probe_ns = 0;
		return NEVER_NS;
	}

	uint8_t code = qp->attr.timeout;
	uint64_t timeout_ns = code ? ack_timeout_ns(max_u64(code, TIMEOUT_CODE_MIN)) : NEVER_NS;
	uint64_t patience_ns = qp->connection->patience_ns;
	uint64_t pause_ns =
		min_u64(patience_ns << sender->probes_sent, max_u64(patience_ns, PROBE_MAX_NS));

	/* Nor is waiting for bandwidth. */
	now_ns = max_u64(now_ns, sender->trail.leaves_ns);
	if (!sender->deadline_ns)
		sender->deadline_ns = code ? now_ns + timeout_ns : NEVER_NS;
	if (!sender->probe_ns)
		sender->probe_ns = now_ns + min_u64(pause_ns, timeout_ns / PROBES_PER_TIMEOUT);
	return min_u64(sender->deadline_ns, sender->probe_ns);
}

void sender_on_deadline(struct qp *qp, uint64_t now_ns)
{
	struct sender *sender = &qp->connection->sender;
	bool has_expired = sender->deadline_ns && now_ns >= sender->deadline_ns;

	if (!is_sending(qp))
		return;
	if (has_expired) {
		if (sender->mode != SENDER_AWAITING_RECEIVE &&
		    sender->retries_used < qp->attr.retry_cnt)
			tally_retries(qp, RETRY_TIMEOUT, 1);
		if (sender->mode == SENDER_AWAITING_RECEIVE ||
		    sender->retries_used++ < qp->attr.retry_cnt ||
		    diagnose_patience(qp, IBV_WC_RETRY_EXC_ERR))
			start_over(qp, SENDER_PROBING);
		else
			requester_complete(qp, IBV_WC_RETRY_EXC_ERR);
	} else if (sender->probe_ns && now_ns >= sender->probe_ns) {
		sender->feedback.saw_silence |= !sender->probes_sent;
		sender->probes_sent += sender->probes_sent < PROBE_DOUBLINGS_MAX;
		sender->probe_ns = 0;
		go_back(qp, SENDER_PROBING);
	}
}
