#include "device/key.h"

#include "base/mappings.h"
#include "base/random.h"
#include "device/cq.h"

#define ACCESS_NEEDING_LOCAL_WRITE (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define ACCESS_KNOWN                                                                               \
	(IBV_ACCESS_LOCAL_WRITE | ACCESS_NEEDING_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ |            \
	 IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB |  \
	 IBV_ACCESS_OPTIONAL_RANGE)

int pd_init(struct pd *pd, struct ibv_context *context)
{
	pd->ibv.context = context;
	pd->ibv.handle = nic_next_serial(nic_of(context));
	return object_add(context, OBJECT_PD, &pd->node);
}

int pd_destroy(struct pd *pd)
{
	if (pd->users)
		return -EBUSY;
	object_remove(pd->ibv.context, OBJECT_PD, &pd->node);
	return 0;
}

static struct key_record *record_create(struct peer *self, uint32_t index)
{
	_Atomic segment_ref *page = &self->root->key_pages[index / KEY_PAGE_RECORDS];
	segment_ref ref;

	if (!*page &&
	    segment_alloc(&self->segment, KEY_PAGE_RECORDS * sizeof(struct key_record), &ref))
		*page = ref;
	return key_record(self, index);
}

static int key_create(struct nic *nic, const struct key_grant *grant, uint32_t *key)
{
	int index = table_insert(&nic->keys, NULL);

	if (index < 0)
		return -ENOMEM;

	struct key_record *record = record_create(nic->self, index);

	if (!record) {
		table_remove(&nic->keys, index);
		return -ENOMEM;
	}

	/* A random tag, but never the one that this index had last. */
	uint8_t tag = record->key + 1 + random_u64() % UINT8_MAX;

	*key = (uint32_t)index << 8 | tag;
	record->key = *key;
	record->grant = *grant;
	record->has_received = false;
	record->version += KEY_LIVE - KEY_FREE;
	return 0;
}

static void key_destroy(struct nic *nic, uint32_t key)
{
	struct key_record *record = key_record(nic->self, key_index(key));

	record->version += KEY_CLOSING - KEY_LIVE;
	visit_revoke(nic, uses_key(key_index(key)));

	bool has_received = record->has_received;

	if (has_received) {
		nic_for_each(struct cq, cq, nic, OBJECT_CQ)
			cq_place_payloads(cq);
	}
	record->version += KEY_PHASES - KEY_CLOSING;
	if (has_received) {
		/* A sender that was stopped can have added one since, which is being polled now. */
		nic_for_each(struct cq, cq, nic, OBJECT_CQ)
			cq_await_poller(cq);
	}
	table_remove(&nic->keys, key_index(key));
}

static int range_check(struct nic *nic, const struct mr_range *range, uint64_t iova)
{
	uint64_t address = (uintptr_t)range->address;
	unsigned int access = range->access;

	if ((access & ~ACCESS_KNOWN) ||
	    ((access & ACCESS_NEEDING_LOCAL_WRITE) && !(access & IBV_ACCESS_LOCAL_WRITE)))
		return -EINVAL;
	if (access & IBV_ACCESS_ON_DEMAND)
		return -EOPNOTSUPP;
	if (!range->length || address + range->length < address || iova + range->length - 1 < iova)
		return -EINVAL;
	return mappings_check(nic->mappings_fd, address, range->length,
			      access & IBV_ACCESS_LOCAL_WRITE);
}

/* Makes @mr describe @range under a new key. It leaves the old key and PD to the caller. */
static int mr_assign(struct mr *mr, const struct mr_range *range)
{
	struct nic *nic = nic_of(range->pd->context);
	struct key_grant grant = {
		.pd = range->pd->handle,
		.access = range->access,
		.iova = range->access & IBV_ACCESS_ZERO_BASED ? 0 : range->iova,
		.length = range->length,
		.address = (uintptr_t)range->address,
	};
	uint32_t key;
	int error = range_check(nic, range, grant.iova);

	if (!error)
		error = key_create(nic, &grant, &key);
	if (error)
		return error;

	mr->ibv = (struct ibv_mr){
		.context = range->pd->context,
		.pd = range->pd,
		.addr = range->address,
		.length = range->length,
		.handle = key_index(key),
		.lkey = key,
		.rkey = key,
	};
	mr->iova = range->iova;
	mr->access = range->access;
	to_pd(range->pd)->users++;
	return 0;
}

static void mr_release(const struct ibv_mr *mr)
{
	key_destroy(nic_of(mr->context), mr->lkey);
	to_pd(mr->pd)->users--;
}

int mr_init(struct mr *mr, const struct mr_range *range)
{
	int error = object_add(range->pd->context, OBJECT_MR, &mr->node);

	if (error)
		return error;
	error = mr_assign(mr, range);
	if (error)
		object_remove(range->pd->context, OBJECT_MR, &mr->node);
	return error;
}

int mr_change(struct mr *mr, const struct mr_range *range)
{
	struct ibv_mr old = mr->ibv;

	if (range->pd->context != old.context)
		return -EINVAL;

	int error = mr_assign(mr, range);

	if (!error)
		mr_release(&old);
	return error;
}

void mr_destroy(struct mr *mr)
{
	mr_release(&mr->ibv);
	object_remove(mr->ibv.context, OBJECT_MR, &mr->node);
}
