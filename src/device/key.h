/* Protection domains, memory regions, and the keys that a responder or requester checks. */
#pragma once

#include "device/nic.h"
#include "device/visit.h"

struct pd {
	struct ibv_pd ibv; /* Its handle is the number that keys and QPs carry. */
	struct list node;
	uint32_t users;
};

struct mr {
	struct ibv_mr ibv;
	struct list node;
	uint64_t iova;
	unsigned int access;
};

/* What a key grants. */
struct key_grant {
	uint32_t pd;
	uint32_t access;
	uint64_t iova;
	uint64_t length;
	uint64_t address; /* Of the byte at @iova, in the owner's memory. */
};

/* The low bits of a record's version. The rest count its lives. */
enum key_phase {
	KEY_FREE,
	KEY_LIVE,
	KEY_CLOSING, /* Good only for placing messages that have already been accepted. */
	KEY_PHASES = 4,
};

/* Shared, and never freed: a reader guards @version, and so learns if the rest was torn. */
struct key_record {
	cache_aligned _Atomic uint32_t version;
	uint32_t key;
	_Atomic uint32_t has_received; /* Only then can payloads in CQs be bound for its memory. */
	uint32_t reserved;
	struct key_grant grant;
};

/* A range of one process's memory, as a key's holder names it. */
struct key_use {
	uint32_t key;
	uint32_t pd;
	uint32_t access;
	uint32_t length;
	uint64_t iova;
};

static inline struct pd *to_pd(struct ibv_pd *pd)
{
	return container_of(pd, struct pd, ibv);
}

static inline struct mr *to_mr(struct ibv_mr *mr)
{
	return container_of(mr, struct mr, ibv);
}

static inline uint32_t key_index(uint32_t key)
{
	return key >> 8;
}

static always_inline struct key_record *key_record(struct peer *peer, uint32_t index)
{
	if (index >= KEY_PAGES * KEY_PAGE_RECORDS)
		return NULL;

	struct key_record *page =
		peer_at(peer, load_acquire(&peer->root->key_pages[index / KEY_PAGE_RECORDS]));

	return page ? &page[index % KEY_PAGE_RECORDS] : NULL;
}

/*
 * Checks tag, PD, rights and range, and finds the memory. Returns the record, or NULL to refuse.
 * @visit comes to rely on the key. The owner passes NULL for it, under a CQ's lock, when it places
 * a message that was accepted earlier.
 */
static always_inline struct key_record *key_resolve(struct peer *peer, struct visit *visit,
						    const struct key_use *use, struct iovec *memory)
{
	struct key_record *record = key_record(peer, key_index(use->key));

	if (!record)
		return NULL;

	uint32_t version = load_acquire(&record->version);
	enum key_phase phase = version % KEY_PHASES;
	const struct key_grant *grant = &record->grant;
	uint64_t offset = use->iova - grant->iova;

	if ((phase != KEY_LIVE && (visit || phase != KEY_CLOSING)) || record->key != use->key ||
	    grant->pd != use->pd || (use->access & ~grant->access) || offset > grant->length ||
	    use->length > grant->length - offset)
		return NULL;
	if (visit)
		visit_rely(visit, &record->version, version, uses_key(key_index(use->key)));
	*memory = (struct iovec){ address_to_pointer(grant->address + offset), use->length };
	return record;
}

/* These need nic->lock. Objects arrive all zero, and the caller frees them. */

int pd_init(struct pd *pd, struct ibv_context *context);
int pd_destroy(struct pd *pd);

/* What a caller asks to register. */
struct mr_range {
	struct ibv_pd *pd;
	void *address;
	size_t length;
	uint64_t iova;
	unsigned int access;
};

int mr_init(struct mr *mr, const struct mr_range *range);

/* Gives @mr a new key. On failure it keeps the old one. */
int mr_change(struct mr *mr, const struct mr_range *range);

/* On return nothing touches the memory. */
void mr_destroy(struct mr *mr);
