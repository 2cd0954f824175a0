/* Protection domains and memory regions. */
#include <stdlib.h>

#include "api/verbs/abi.h"
#include "device/key.h"

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct pd *pd = calloc(1, sizeof(*pd));

	return as_object(pd, pd ? with_nic(context, pd_init(pd, context)) : -ENOMEM);
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	int error = with_nic(pd->context, pd_destroy(to_pd(pd)));

	if (!error)
		free(to_pd(pd));
	return as_errno(error);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
				unsigned int access)
{
	struct mr_range range = { pd, address, length, iova, access };
	struct mr *mr = calloc(1, sizeof(*mr));

	return as_object(mr, mr ? with_nic(pd->context, mr_init(mr, &range)) : -ENOMEM);
}

struct ibv_mr *(ibv_reg_mr_iova)(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
				 int access)
{
	return ibv_reg_mr_iova2(pd, address, length, iova, access);
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *pd, void *address, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, access);
}

int ibv_rereg_mr(struct ibv_mr *ibv, int flags, struct ibv_pd *pd, void *address, size_t length,
		 int access)
{
	struct mr *mr = to_mr(ibv);
	bool moves = flags & IBV_REREG_MR_CHANGE_TRANSLATION;
	struct mr_range range = {
		.pd = flags & IBV_REREG_MR_CHANGE_PD ? pd : ibv->pd,
		.address = moves ? address : ibv->addr,
		.length = moves ? length : ibv->length,
		.iova = moves ? (uintptr_t)address : mr->iova,
		.access = flags & IBV_REREG_MR_CHANGE_ACCESS ? (unsigned int)access : mr->access,
	};

	if (!flags || (flags & ~IBV_REREG_MR_FLAGS_SUPPORTED) || !range.pd ||
	    (moves && (!address || !length)) || (access && !(flags & IBV_REREG_MR_CHANGE_ACCESS))) {
		errno = EINVAL;
		return IBV_REREG_MR_ERR_INPUT;
	}
	return as_errno(with_nic(ibv->context, mr_change(mr, &range))) ? IBV_REREG_MR_ERR_CMD : 0;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	int error = with_nic(mr->context, (mr_destroy(to_mr(mr)), 0));

	if (!error)
		free(to_mr(mr));
	return as_errno(error);
}
