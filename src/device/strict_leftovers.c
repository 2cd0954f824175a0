/* Objects that are never destroyed, and events that are never acknowledged. */
#include <search.h>
#include <stdlib.h>

#include "device/cq.h"
#include "device/mr.h"
#include "device/srq.h"
#include "device/strict_state.h"

/* For each kind of object, in one review. The rest are counted together. */
#define LINES_NAMED 3

/* Another thread may be about to acknowledge. */
#define BLOCK_PATIENCE_NS (500 * NS_PER_MS)

/* Hidden QPs go with what they are part of. */
static const char *const kind_names[OBJECT_KINDS] = {
	[OBJECT_QP] = "QP",
	[OBJECT_XRC_QP] = "XRC receive QP",
	[OBJECT_SRQ] = "SRQ",
	[OBJECT_XRCD] = "XRC domain",
	[OBJECT_AH] = "address handle",
	[OBJECT_MKEY] = "indirect key",
	[OBJECT_MW] = "window",
	[OBJECT_MR] = "region",
	[OBJECT_DM] = "device memory block",
	[OBJECT_CQ] = "CQ",
	[OBJECT_CHANNEL] = "completion channel",
	[OBJECT_PARENT_DOMAIN] = "parent domain",
	[OBJECT_TD] = "thread domain",
	[OBJECT_PD] = "PD",
};

struct origin {
	uintptr_t node;
	call_site site;
};

static int compare(const void *first, const void *second)
{
	const struct origin *a = first;
	const struct origin *b = second;

	return compare_u64(a->node, b->node);
}

/* Needs strict->lock. */
static struct origin *find(struct strict *strict, const struct list *node)
{
	struct origin **found =
		tfind(&(struct origin){ .node = (uintptr_t)node }, &strict->sites, compare);

	return found ? *found : NULL;
}

/* For lack of memory the object has no site. */
void strict_add_object(struct nic *nic, const struct list *node)
{
	struct origin *origin = malloc(sizeof(*origin));

	if (!origin)
		return;
	*origin = (struct origin){ (uintptr_t)node, site_of_caller() };
	spin_lock(&nic->strict->lock);
	if (!tsearch(origin, &nic->strict->sites, compare))
		free(origin);
	spin_unlock(&nic->strict->lock);
}

void strict_remove_object(struct nic *nic, const struct list *node)
{
	spin_lock(&nic->strict->lock);

	struct origin *origin = find(nic->strict, node);

	if (origin)
		tdelete(origin, &nic->strict->sites, compare);
	spin_unlock(&nic->strict->lock);
	free(origin);
}

call_site leftovers_site(struct strict *strict, const struct list *node)
{
	spin_lock(&strict->lock);

	const struct origin *origin = find(strict, node);
	call_site site = origin ? origin->site : 0;

	spin_unlock(&strict->lock);
	return site;
}

/* Objects of one kind that were made on one line, or in the last group anywhere. */
struct group {
	call_site site;
	uint32_t count;
	char line[SITE_TEXT_BYTES];
};

static struct group *group_for(struct group *groups, call_site site)
{
	char line[SITE_TEXT_BYTES];
	struct group *group = groups;

	site_describe(site, line);
	while (group < groups + LINES_NAMED && group->count && strcmp(group->line, line) != 0)
		group++;
	group->site = site;
	memcpy(group->line, line, sizeof(line));
	return group;
}

static void review_kind(struct context *context, enum object_kind kind, const char *moment)
{
	const struct list *objects = &context->objects[kind];
	struct group groups[LINES_NAMED + 1] = { 0 };

	for (const struct list *node = objects->next; node != objects; node = node->next)
		group_for(groups, leftovers_site(context->nic->strict, node))->count++;
	for (const struct group *group = groups; group <= groups + LINES_NAMED && group->count;
	     group++) {
		if (strict_is_news(kind_names[kind], group->site))
			finding_report(SEVERITY_WARNING, "leak", group->site,
				       "%u %s%s made %s %s still there %s", group->count,
				       kind_names[kind], group->count > 1 ? "s" : "",
				       group < groups + LINES_NAMED || group->count == 1
					       ? "here"
					       : "here or elsewhere",
				       group->count > 1 ? "were" : "was", moment);
	}
}

static void review_events(struct context *context, const struct list *node, const char *kind,
			  const struct event_count *count, const char *moment)
{
	if (event_unacknowledged(count) <= 0)
		return;

	call_site site = leftovers_site(context->nic->strict, node);

	strict_report(SEVERITY_WARNING, "unacknowledged-events", site,
		      "%d of the events of the %s made here had not been acknowledged %s, so "
		      "destroying it would have blocked",
		      event_unacknowledged(count), kind, moment);
}

void strict_review(struct context *context, const char *moment)
{
	list_for_each(struct mr, mr, &context->objects[OBJECT_MR], node)
		pages_review(mr);
	list_for_each(struct qp, qp, &context->objects[OBJECT_QP], node)
		review_events(context, &qp->node, "QP", &qp->events, moment);
	list_for_each(struct srq, srq, &context->objects[OBJECT_SRQ], node)
		review_events(context, &srq->node, "SRQ", &srq->events, moment);
	list_for_each(struct cq, cq, &context->objects[OBJECT_CQ], node) {
		review_events(context, &cq->node, "CQ", &cq->subscription.events, moment);
		review_events(context, &cq->node, "CQ", &cq->events, moment);
	}
	for (int kind = 0; kind < OBJECT_KINDS; kind++) {
		if (kind_names[kind])
			review_kind(context, kind, moment);
	}
}

void strict_await_acknowledgements(struct context *context, const struct event_count *count)
{
	uint64_t deadline_ns = clock_now_ns() + BLOCK_PATIENCE_NS;
	struct timespec deadline = { (time_t)(deadline_ns / NS_PER_S),
				     (long)(deadline_ns % NS_PER_S) };

	while (event_unacknowledged(count) > 0) {
		if (pthread_cond_clockwait(&context->event_acknowledged, &context->event_lock,
					   CLOCK_MONOTONIC, &deadline) != ETIMEDOUT)
			continue;

		call_site site = site_of_caller();

		strict_report(SEVERITY_WARNING, "destroy-blocks", site,
			      "this call is blocked until %d more of the object's events are "
			      "acknowledged, by ibv_ack_cq_events or ibv_ack_async_event",
			      event_unacknowledged(count));
		return;
	}
}
