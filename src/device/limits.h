/* What the device offers. Counts are for one process, and each can be reached. */
#pragma once

#include <stdint.h>

#define PORT_NUMBER 1

#define MAX_QP (1 << 20)
#define MAX_MR (1 << 20)
#define MAX_MW (1 << 20)
#define MAX_MKEY (1 << 20)
#define MAX_DM_BYTES (1 << 20)
#define MAX_PD (1 << 20)
#define MAX_AH (1 << 20)
#define MAX_CQ (1 << 16)
#define MAX_SRQ (1 << 16)
#define MAX_CQE ((1 << 22) - 1)
#define MAX_WR (1 << 15)
#define MAX_SGE 32
#define MAX_INLINE_BYTES 1024
#define MAX_RD_ATOMIC 16
/* perftest asks for what the peer offers, and Soft-RoCE offers this. */
#define MAX_INITIATOR_DEPTH 128
#define MAX_MESSAGE_BYTES (UINT32_C(1) << 31)
#define MAX_RETRY_COUNT 7
#define MAX_TIMER_CODE 31
#define MAX_CQ_MODERATION_COUNT 4095
#define MAX_CQ_MODERATION_PERIOD_US UINT16_MAX

/* These are shared by all the processes of a fabric. */
#define MAX_XRC_DOMAINS 4096
#define MAX_XRC_RECV_QPS 0x10000
#define MAX_MCAST_GROUPS 256
#define MAX_MCAST_QPS 64

#define MIN_CQ_SLOTS 64
#define MIN_SEND_WR 64
#define MIN_INLINE_BYTES 64

/* How long an ACK may be held back, 16 ms, as the device and its connection manager tell it. */
#define ACK_DELAY_CODE 12

#define QPN_MASK 0xffffff
#define PSN_MASK 0xffffff
#define MULTICAST_QPN 0xffffff
#define GRH_BYTES 40

/* QP numbers are leased from the agent in blocks. */
#define QPN_BLOCK_SIZE 4096
#define QPN_BLOCKS ((QPN_MASK + 1) / QPN_BLOCK_SIZE)

/* Those from here on are not leased. XRC receive QPs have the first of them. */
#define XRC_FIRST_QPN 0xfe0000
