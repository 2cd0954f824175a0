/*
 * The memory that the soak's supervisor and workers share. A process may die at any instruction, so
 * nothing here is locked, and each field but the counters has one writer at a time.
 *
 * Every ordered pair of workers runs one link after another: the client offers it, the server
 * answers, and the client makes requests. Whoever is about to break a link says so here first, so
 * any error that the board does not excuse is a fault.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define WORKERS 7
#define BOARD_FD 3

enum carrier {
	LOCAL,
	WIRE,
	CARRIERS
};

enum transport {
	RC,
	UC,
	UD,
	XRC,
	DC,
	DC_STREAMS,
	TRANSPORTS
};

enum key_type {
	KEY_REGION,
	KEY_IOVA,
	KEY_ON_DEMAND,
	KEY_DEVICE_MEMORY,
	KEY_WINDOW_1,
	KEY_WINDOW_2,
	KEY_LIST,
	KEY_INTERLEAVED,
	KEY_PAGES,
	KEY_SIGNATURE,
	KEY_TYPES
};

/* Of two processes: whether a link's memory lay in moved pages, or its worker never has any. */
enum pairing {
	MOVED_TO_MOVED,
	MOVED_TO_ORDINARY,
	ORDINARY_TO_MOVED,
	PAIRINGS
};

static const char *const carrier_names[CARRIERS] = { "local", "wire" };
static const char *const transport_names[TRANSPORTS] = {
	"RC", "UC", "UD", "XRC", "DC", "DC streams"
};
static const char *const key_names[KEY_TYPES] = {
	"region",	 "region with iova", "on-demand region", "device memory", "type 1 window",
	"type 2 window", "list key",	     "interleaved key",	 "page key",	  "signature key",
};

static const char *const pairing_names[PAIRINGS] = { "moved to moved", "moved to ordinary",
						     "ordinary to moved" };

enum order {
	ORDER_NONE,
	ORDER_STOP_IN_COPY,
	ORDER_FORK,
	ORDER_HAND_OVER,
	ORDER_REOPEN,
	ORDER_LEAVE
};

/* Harm that is done on purpose, to show that the checks notice it. */
enum sabotage {
	SABOTAGE_NONE,
	SABOTAGE_FLIP,
	SABOTAGE_ERROR,
	SABOTAGE_LOSE,
	SABOTAGE_DOUBLE,
	SABOTAGE_HANG,
	SABOTAGE_LEAK,
	SABOTAGES
};

/* A worker's place, which one process after another takes. */
struct seat {
	_Atomic uint32_t life; /* Rises before its process is ended. */
	_Atomic uint32_t ready_life; /* The last that has had the device open. */
	_Atomic uint32_t ready_era;
	_Atomic int heir; /* The pid that took over at ORDER_HAND_OVER. */
	_Atomic enum order order; /* The worker clears it when it is done. */
	_Atomic uint64_t turns;
	enum carrier carrier;
	bool has_fast_memory;
	bool has_idle_thread; /* Pages move in another way if a program has several. */
};

/* The client's half of a link. It clears @link to quit, and before it changes the rest. */
struct offer {
	_Atomic uint32_t link;
	_Atomic uint32_t client_life, server_life, era, qpn;
	_Atomic uint32_t posted;
	_Atomic uint32_t checksum; /* Of what the server's memory should hold in the end. */
	_Atomic bool is_moved; /* Its slots were, in the end. */
	_Atomic uint32_t finished_link;
};

/* The server's half. */
struct answer {
	_Atomic uint32_t link;
	uint32_t qpn, srqn, rkey;
	uint64_t address;
	_Atomic uint32_t received;
	_Atomic uint32_t ended_link;
};

struct board {
	uint64_t seed;
	uint64_t pace_ns;
	uint64_t patience_ns;
	enum sabotage sabotage;
	int supervisor;

	_Atomic bool failed;
	_Atomic uint32_t era; /* Rises before the agent is killed, and again once it is dead. */
	struct seat seats[WORKERS];
	struct offer offers[WORKERS][WORKERS]; /* By client, then server. */
	struct answer answers[WORKERS][WORKERS];

	_Atomic uint32_t links;
	_Atomic uint64_t requests, bytes, excused_errors;
	_Atomic uint64_t audits_by_transport[TRANSPORTS][CARRIERS];
	_Atomic uint64_t audits_by_key[KEY_TYPES][CARRIERS];
	_Atomic uint64_t audits_by_pairing[PAIRINGS][CARRIERS];
};

extern struct board *board;
