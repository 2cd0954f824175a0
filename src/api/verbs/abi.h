/* What the files of the verbs ABI share: its error conventions, and the entry points of a context.
 */
#pragma once

#include "device/nic.h"

/* Evaluates @call, which gives 0 or a negative errno, under the lock of the context's nic. */
#define with_nic(context, call)                                                                    \
	({                                                                                         \
		struct nic *nic_ = nic_of(context);                                                \
		int error_ = nic_enter(nic_);                                                      \
		if (!error_) {                                                                     \
			error_ = (call);                                                           \
			nic_unlock(nic_);                                                          \
		}                                                                                  \
		error_;                                                                            \
	})

/* Each verb fails in one of these three ways. All set errno, which many programs print. */

static inline int as_errno(int error)
{
	if (unlikely(error))
		errno = -error;
	return -error;
}

static inline int as_minus_one(int error)
{
	return as_errno(error) ? -1 : 0;
}

/* Frees @object on failure. */
void *as_object(void *object, int error);

/* The operations that inline verbs reach through the context, each set by the file that has it. */
void query_ops_install(struct verbs_context *context);
void cq_ops_install(struct verbs_context *context);
void qp_ops_install(struct verbs_context *context);
void post_ops_install(struct verbs_context *context);

/* Those that they reach through the object. */
void cq_ex_install(struct ibv_cq_ex *cq);
void wr_install(struct ibv_qp_ex *qp);

struct channel;

/* Destroys a channel that no CQ uses, but does not free it. Needs nic->lock. */
void channel_withdraw(struct channel *channel);

uint64_t device_node_guid(const struct ibv_device *device);
