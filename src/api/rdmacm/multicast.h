/* An id's multicast groups. A join sends no message: it attaches the QP. All need the lock. */
#pragma once

#include "api/rdmacm/cma.h"

/* The program takes the event of a join, which is when the QP is attached. */
void cma_complete_join(struct cma_event *event);

/* Call before the id's QP is destroyed. */
void cma_detach_groups(struct cma_id *id);

/* Leaves the QP alone, since the program may have destroyed it behind the id's back. */
void cma_forget_groups(struct cma_id *id);
