#include "carrier/shortcut.h"

#include "carrier/adapter.h"
#include "carrier/local.h"
#include "carrier/worker.h"

/* Fills in @end for the key that @visit has just resolved, to @piece. */
static bool survey_end(struct shortcut_end *end, const struct visit *visit,
		       const struct key_record *record, const struct iovec *piece,
		       struct link *link, uint32_t moves, struct recent_alias *alias)
{
	struct key_grant grant = record->grant;

	if (visit->key_traits || !visit_holds(visit) || !direct_reach(link, moves, alias, piece))
		return false;

	struct extent part = extent_meet(extent_of(grant.address, grant.length), alias->extent);

	end->uses = visit->uses;
	end->life = visit->guards[visit->guard_count - 1];
	end->iova = grant.iova + (part.start - grant.address);
	end->bytes = extent_bytes(part);
	end->address = part.start;
	end->memory = address_to_pointer(part.start + alias->shift);
	return true;
}

static bool survey_home(struct shortcut *way, struct copy *copy, struct qp *qp,
			const struct wqe *wqe)
{
	struct link *own = &to_adapter(qp->nic)->own;
	struct key_use use = requester_key_use(qp, wqe, 0);
	struct iovec piece;
	const struct key_record *record = key_resolve(&own->peer, &copy->home, &use, &piece);

	way->home.key = use.key;
	return record && survey_end(&way->home, &copy->home, record, &piece, own,
				    own->peer.root->moves, &copy->home_alias);
}

static bool survey_away(struct shortcut *way, struct copy *copy, struct qp *qp,
			const struct wqe *wqe)
{
	struct request request;
	struct iovec piece;

	way->moves = way->link->peer.root->moves;
	way->target = responder_find(&copy->away, way->qpn);
	way->away.key = wqe->key;
	requester_describe(qp, wqe, qp->attr.sq_psn, &request);

	const struct key_record *record =
		way->target ? responder_grant(&copy->away, way->target, &request, &piece) : NULL;

	return record && survey_end(&way->away, &copy->away, record, &piece, way->link, way->moves,
				    &copy->away_alias);
}

/* Makes every check of the request, and has no effect but on @way. */
static fast_path out_of_line bool survey(struct shortcut *way, struct worker *worker, struct qp *qp,
					 const struct wqe *wqe, uint32_t qpn)
{
	struct copy *copy = &worker->copy;
	bool is_found = false;

	way->op = wqe->op;
	way->qpn = qpn;
	way->home_visitor = worker->visitor;
	way->home.uses = 0;
	way->home.bytes = 0;
	visit_begin(&copy->home, qp->nic->self, worker->visitor, 0);
	way->home.epoch = load_relaxed(&worker->visitor->epoch);
	way->link = (wqe->flags & IBV_SEND_INLINE) || survey_home(way, copy, qp, wqe)
			    ? link_find(to_adapter(qp->nic), qpn)
			    : NULL;
	way->visitor = way->link ? worker_visitor(worker, way->link) : NULL;
	if (way->visitor) {
		visit_begin(&copy->away, &way->link->peer, way->visitor, 0);
		way->away.epoch = load_relaxed(&way->visitor->epoch);
		is_found = survey_away(way, copy, qp, wqe);
		visit_end(&copy->away);
	}
	way->qp = is_found ? qp : NULL;
	return is_found;
}

/* Only if this is true may a visit use what the shortcut knows of that process. */
static bool is_current(const struct peer *peer, const struct shortcut_end *end)
{
	return likely(peer->root->epoch == end->epoch);
}

static bool grants(const struct shortcut_end *end, uint32_t key, uint64_t iova, uint32_t length)
{
	uint64_t offset = iova - end->iova;

	return likely(key == end->key) && likely(offset < end->bytes) &&
	       likely(offset + length <= end->bytes) &&
	       likely(load_relaxed(end->life.word) == end->life.value);
}

static uint8_t *memory_at(const struct shortcut_end *end, uint64_t iova)
{
	return end->memory + (iova - end->iova);
}

/* For a copy that the peer has passed over. */
static rarely_called bool has_landed(const struct shortcut *way, const struct wqe *wqe)
{
	const struct shortcut_end *end = &way->away;
	struct iovec piece = { address_to_pointer(end->address + wqe->address - end->iova),
			       wqe->length };

	direct_await_moves(way->link, way->home_visitor, way->visitor);
	return direct_has_landed(way->link, way->moves, &piece, 1);
}

/* Within both visits. */
static bool copy_across(const struct shortcut *way, struct qp *qp, struct wqe *wqe)
{
	uint32_t psn = qp->attr.sq_psn;
	uint32_t next_psn = requester_next_psn(qp, wqe, psn);

	if (!responder_take_psns(way->target, psn, next_psn))
		return false;
	qp->attr.sq_psn = next_psn;

	uint8_t *remote = memory_at(&way->away, wqe->address);
	uint8_t *local = wqe->flags & IBV_SEND_INLINE ? (uint8_t *)wqe->sges
						      : memory_at(&way->home, wqe->sges[0].addr);

	if (way->op->fetches)
		move_tail_last(local, remote, wqe->length);
	else
		move_tail_last(remote, local, wqe->length);
	if (likely(visitor_end_direct(way->visitor, &way->link->peer, way->moves)) ||
	    has_landed(way, wqe))
		return true;
	responder_take_psns(way->target, next_psn, psn);
	qp->attr.sq_psn = psn;
	return false;
}

/* Within the visit to this process. */
static bool cross(const struct shortcut *way, struct qp *qp, struct wqe *wqe)
{
	struct visitor *visitor = way->visitor;

	visitor_begin_direct(visitor);
	visitor_enter(visitor, &way->link->peer, way->away.uses);

	bool is_done = is_current(&way->link->peer, &way->away) &&
		       grants(&way->away, wqe->key, wqe->address, wqe->length) &&
		       local_lets_in(way->target, qp, wqe) && copy_across(way, qp, wqe);

	if (unlikely(!is_done))
		visitor_end_direct(visitor, &way->link->peer, way->moves);
	visitor_leave(visitor);
	return is_done;
}

/* Within a visit to this process that has declared the shortcut's uses. */
static bool follow(const struct shortcut *way, struct qp *qp, struct wqe *wqe)
{
	const struct adapter *adapter = to_adapter(qp->nic);
	const struct ibv_sge *sge = wqe->sges;

	return is_current(&adapter->own.peer, &way->home) && likely(link_lives(way->link)) &&
	       likely(!directory_cut(adapter->membership.directory, adapter->membership.process,
				     way->link->peer.owner)) &&
	       ((wqe->flags & IBV_SEND_INLINE) ||
		grants(&way->home, sge->lkey, sge->addr, wqe->length)) &&
	       cross(way, qp, wqe);
}

/* These two release the worker. */
static fast_path out_of_line bool take_new(struct qp *qp, struct wqe *wqe, uint32_t qpn,
					   struct worker *worker, struct shortcut *way)
{
	bool is_done = false;

	if (survey(way, worker, qp, wqe, qpn)) {
		visitor_enter(worker->visitor, qp->nic->self, way->home.uses);
		is_done = follow(way, qp, wqe);
	}
	worker_release(worker);
	return is_done;
}

static fast_path out_of_line bool take_known(struct qp *qp, struct wqe *wqe, struct worker *worker,
					     struct shortcut *way)
{
	visitor_narrow(worker->visitor, way->home.uses);
	if (unlikely(!follow(way, qp, wqe)))
		return take_new(qp, wqe, way->qpn, worker, way);
	worker_release(worker);
	return true;
}

/* QPs and keys are mostly numbered in rows, which a sum spreads well. */
static uint32_t place_of(const struct wqe *wqe, uint32_t qpn)
{
	uint32_t lkey = wqe->flags & IBV_SEND_INLINE ? 0 : wqe->sges[0].lkey;

	return (qpn + key_index(wqe->key) + key_index(lkey) + wqe->op->fetches * (SHORTCUTS / 2)) %
	       SHORTCUTS;
}

bool shortcut_carry(struct qp *qp, struct wqe *wqe, uint32_t qpn)
{
	struct worker *worker = worker_try(to_adapter(qp->nic), qp->local.worker);

	if (unlikely(!worker))
		return false;

	struct shortcut *way = &worker->shortcuts[place_of(wqe, qpn)];

	if (likely(way->qp == qp) && likely(way->op == wqe->op) && likely(way->qpn == qpn))
		return take_known(qp, wqe, worker, way);
	return take_new(qp, wqe, qpn, worker, way);
}
