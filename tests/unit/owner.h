/* A process's segment with one open receive queue in it, and no carrier or engine. */
#pragma once

#include "device/nic.h"
#include "device/rq.h"
#include "unit.h"

#define OWNER_ID 1
#define OWNER_RECEIVES 64

struct owner {
	struct peer self;
	struct nic nic;
	struct rq rq;
};

/* A test's setup and teardown. Its state is the owner. */
int owner_create(void **state);
int owner_destroy(void **state);

/* Posts @count receives, numbered from @first. */
void owner_post(struct owner *owner, uint64_t first, uint32_t count);

/* The claim must succeed, and be of the receive numbered @id. */
struct claim owner_expect_claim(struct owner *owner, uint32_t process, uint64_t id);
void owner_expect_no_receive(struct owner *owner);
