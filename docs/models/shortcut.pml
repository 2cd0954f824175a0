/*
 * A sender remembers where a key's memory is, and copies there for as long as the owner's epoch
 * lasts (shortcut.c), with a store buffer. The owner takes that memory away twice (visit.c). The
 * sender dies at any step. The key's version, which the code also looks at, is left out.
 *
 * holds
 * late_copy  -DNO_ENTRY_FENCE    visitor_enter() has no fence
 * late_copy  -DEARLY_COMPARISON  is_current() compares the epoch that was loaded before the fence
 * late_copy  -DLATE_EPOCH        survey() notes the epoch after its checks
 */
#define VISITS 3
#define LIVES 2

#define EPOCH 0 /* struct visitor */
#define WORDS 1
#define BUFFERED_THREADS 1
#define BUFFERED_STORES 3
#include "common.h"

FAULT late_copy;

byte epoch = 1, address;
bool is_live = true, is_dead;
bool is_revoked[LIVES]; /* For the check. */

inline survey()
{
	known_epoch = epoch;
	is_known = is_live;
	target = address;
#ifdef LATE_EPOCH
	known_epoch = epoch
#endif
}

inline follow()
{
	began = epoch; /* visitor_enter() */
	store(EPOCH, began);
#ifndef NO_ENTRY_FENCE
	full_fence();
#endif
#ifndef EARLY_COMPARISON
	began = epoch;
#endif
	if
	:: is_known && began == known_epoch -> forbid(late_copy, is_revoked[target])
	:: else
	fi;
	store(EPOCH, 0) /* visitor_leave() */
}

active proctype sender() provided (!is_dead)
{
	byte visits, began, known_epoch, target;
	bool is_known;

	do
	:: d_step { visits < VISITS -> visits++ };
		if
		:: survey()
		:: skip
		fi;
		follow()
	od
}

active proctype owner()
{
	byte revoked_epoch;

	do
	:: is_live = false;
		d_step { revoked_epoch = epoch; epoch++ }; /* visit_outwait() */
		!memory[EPOCH] || memory[EPOCH] > revoked_epoch || is_dead;
		is_revoked[address] = true;
		address < LIVES - 1;
		address++;
		is_live = true
	od
}

init
{
	run drain(0);
	d_step { is_drained(0) -> is_dead = true }
}
