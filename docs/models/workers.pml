/*
 * Two threads share a worker, which each takes by beginning its visit (worker.c, visit.h), with
 * store buffers. A third revokes their key twice (visit.c). All are of one process, so none dies
 * alone and none is passed over.
 *
 * holds
 * two_holders    -DNO_SWAP        visitor_try_take() loads and then stores
 * two_holders    -DEARLY_LEAVE    end_visits() ends the visit at home
 * late_copy      -DNO_WIDENING    visitor_hand_back() leaves the uses narrow
 * late_copy      -DLATE_WIDENING  it widens them after it has left
 * late_copy      -DNO_REENTRY     take_new() declares its key by visitor_narrow()
 * needless_wait  -DNO_NARROWING   set_out() leaves the uses wide
 */
#define THREADS 2
#define TAKES 3 /* By both together. */
#define LIVES 2

/* struct visitor */
#define EPOCH 0
#define USES 1
#define WORDS 2
#define BUFFERED_THREADS THREADS
#define BUFFERED_STORES 4
#include "common.h"

#define USES_KEY 1
#define USES_OTHER_KEY 2
#define USES_ANYTHING 3

FAULT two_holders, late_copy, needless_wait;

byte epoch = 1;
byte version = 1; /* struct key_record. An odd version is KEY_LIVE, and each has other memory. */
byte known_epoch, known_version; /* The worker's shortcut. */
byte takes;
byte holders, revoked_version; /* For the checks, as is the next. */
bool asks_agent;

#define copy(through) forbid(late_copy, through <= revoked_version)
#define visitor_narrow(uses) store(USES, uses)

/* A thread that finds the worker busy turns to another, which is like coming later. */
inline visitor_try_take()
{
	d_step { takes < TAKES -> takes++; began = epoch };
#ifdef NO_SWAP
	full_fence() && !memory[EPOCH];
	d_step {
#else
	d_step {
		full_fence() && !memory[EPOCH];
#endif
		memory[EPOCH] = began;
		began = 0;
		forbid(two_holders, holders);
		holders++
	}
}

inline visitor_enter(uses)
{
	store(USES, uses);
	began = epoch;
	store(EPOCH, began);
	full_fence()
}

inline visitor_hand_back()
{
	d_step { holders--; began = 0; guard = 0 };
#if !defined(NO_WIDENING) && !defined(LATE_WIDENING)
	store(USES, USES_ANYTHING);
#endif
	store(EPOCH, 0);
#ifdef LATE_WIDENING
	store(USES, USES_ANYTHING)
#endif
}

/* local_express.c */
inline ride()
{
#ifndef NO_NARROWING
	visitor_narrow(USES_KEY); /* set_out() */
#endif
	guard = version; /* key_resolve_plain() */
	if
	:: guard % 2 ->
		copy(guard);
		if
		:: d_step { full_fence() -> asks_agent = true }; /* signal_channel() */
			asks_agent = false
		:: skip
		fi
	:: else
	fi
}

/* shortcut.c. The key's version, which follow() also looks at, is left out. */
#define is_current (known_version % 2 && known_epoch == epoch)

inline take_new()
{
	visitor_enter(0); /* survey() */
	known_epoch = began;
	known_version = version;
#ifdef NO_REENTRY
	visitor_narrow(USES_KEY);
#else
	visitor_enter(USES_KEY);
#endif
	if
	:: is_current -> copy(known_version)
	:: else
	fi
}

inline take_known()
{
	if
	:: visitor_narrow(USES_KEY);
		if
		:: is_current -> copy(known_version)
		:: else -> take_new()
		fi
	:: visitor_narrow(0); /* The shortcut was an inline request's. */
		take_new()
	fi
}

/* local.c */
inline local_transmit()
{
	visitor_narrow(0); /* worker_acquire() */
	visitor_enter(0); /* begin_visits() */
	guard = version; /* key_resolve() */
	store(USES, USES_KEY); /* copy_confirm() */
	full_fence();
	if
	:: guard % 2 && guard == version -> copy(guard)
	:: else
	fi;
#ifdef EARLY_LEAVE
	store(EPOCH, 0)
#else
	visitor_narrow(0) /* end_visits() */
#endif
}

active [THREADS] proctype thread()
{
	byte began, guard;

	memory[USES]; /* The worker has been made. */
	do
	:: visitor_try_take();
		if
		:: ride()
		:: take_known()
		:: take_new()
		:: local_transmit()
		fi;
		visitor_hand_back()
	od
}

active proctype revoker()
{
	byte revoked_epoch;

	do
	:: version++; /* key_close_region() */
		d_step { revoked_epoch = epoch; epoch++ }; /* visit_outwait() */
		do
		:: !memory[EPOCH] || memory[EPOCH] > revoked_epoch -> break /* visit_may_use() */
		:: else ->
			if
			:: !(memory[USES] & USES_KEY) -> break
			:: else
			fi
		od;
		atomic { revoked_version = version; revoked_epoch = 0 };
		version < 2 * LIVES;
		version++ /* key_open() */
	od
}

init
{
	atomic { memory[USES] = USES_ANYTHING; run drain(0); run drain(1) }; /* worker_create() */
	/* A revoker of another key would wait for as long as the agent is stopped. */
	d_step { asks_agent -> forbid(needless_wait, memory[USES] & USES_OTHER_KEY) }
}
