/*
 * Two senders claim receives from one queue (rq_claim.c) while its owner frees slots in any order
 * and posts them again (rq.c). The first sender dies at any step. spending.pml takes over where a
 * claim is spent.
 *
 * holds           -DMAX_WR=1 -DPOSTS=4
 * holds           -DMAX_WR=2 -DPOSTS=2
 * wrong_claim     -DNO_SWAP            take() stores, whatever it finds
 * wrong_claim     -DPOSITION_FIRST     rq_claim() loads the slot's position before its claim word
 * missed_receive  -DLATE_RETURNS       claim_returned() loads the count after its search
 * missed_receive  -DNO_DEATH_COUNT     rq_return_claims() counts only what it returns
 */
#include "common.h"

#ifndef MAX_WR
#define MAX_WR 1
#define POSTS 4
#endif
#define SLOTS (2 * MAX_WR)
#define WITHDRAWALS 1

FAULT wrong_claim, missed_receive;

#define HELD 1
#define RETURNED 2
#define SPENT 3
#define claim_word(position, process, state) ((position) * 16 + (process) * 4 + (state))
#define with_state(word, state) ((word) / 4 * 4 + (state))
#define position_of(word) ((word) / 16)
#define holder_of(word) ((word) / 4 % 4)
#define state_of(word) ((word) % 4)

/* struct rq_shared. A cell is a position times 16, plus a slot. */
byte claims[SLOTS], cells[SLOTS], positions[SLOTS];
byte head = SLOTS, returns, returns_seen;

bool has_completion[SLOTS], is_dead;
byte withdrawals;

/*
 * For the checks, a bit for each position: those that nobody has, those of them that senders are
 * bound to find, and for each sender those that have been so since its rq_claim() began.
 */
byte vacant, offered, owed[2];
#define BIT(position) (1 << ((position) - SLOTS))

inline take(wanted)
{
	d_step {
#ifndef NO_SWAP
		if
		:: claims[slot] != seen
		:: else ->
#endif
			forbid(wrong_claim, !(vacant & BIT(wanted)) || positions[slot] != wanted);
			word = claim_word(wanted, _pid, HELD);
			claims[slot] = word;
			vacant = vacant & ~BIT(wanted);
			offered = offered & vacant;
			owed[0] = owed[0] & vacant;
			owed[1] = owed[1] & vacant
#ifndef NO_SWAP
		fi
#endif
		;
		seen = 0
	}
}

inline claim_returned()
{
	do
	:: count = returns;
		do
		:: d_step {
			i < SLOTS;
			if
			:: state_of(claims[i]) == RETURNED && (!seen || claims[i] < seen) ->
				seen = claims[i];
				slot = i
			:: else
			fi;
			i++
		}
		:: d_step { i == SLOTS -> i = 0 }; break
		od;
		if
		:: !seen ->
#ifdef LATE_RETURNS
			count = returns;
#endif
			d_step { returns_seen = count; count = 0; slot = 0 };
			break
		:: else ->
			take(position_of(seen));
			if
			:: d_step { word -> count = 0 }; break
			:: else
			fi
		fi
	od
}

/* It leaves the claim in word and slot, or zero. */
inline rq_claim()
{
	d_step { owed[_pid] = offered; count = returns };
	if
	:: d_step { count != returns_seen -> count = 0 }; claim_returned()
	:: d_step { count == returns_seen -> count = 0 }
	fi;
	do
	:: word -> break
	:: d_step { !word -> position = head; slot = 0; seen = 0 };
		if
		:: position_of(cells[position % SLOTS]) != position ->
			if
			:: position != head
			:: else -> break
			fi
		:: d_step {
			position_of(cells[position % SLOTS]) == position;
			slot = cells[position % SLOTS] % 16
		};
#ifdef POSITION_FIRST
			unclaimed = positions[slot] == position;
			seen = claims[slot];
#else
			seen = claims[slot];
			unclaimed = positions[slot] == position;
#endif
			if
			:: d_step { unclaimed && position_of(seen) != position -> unclaimed = false };
				take(position);
				if
				:: d_step { word -> head = (head == position -> head + 1 : head) }
				:: true /* After rq_claim_plain(), rq_pass() may come at any later time. */
				fi
			:: d_step {
				!unclaimed || position_of(seen) == position;
				unclaimed = false;
				head = (head == position -> head + 1 : head)
			}
			fi
		fi
	od
}

inline rq_return()
{
	d_step {
		forbid(wrong_claim, claims[slot] != word);
		claims[slot] = with_state(word, RETURNED);
		vacant = vacant | BIT(position_of(word))
	};
	d_step { returns++; offered = offered | (vacant & BIT(position_of(word))) }
}

active [2] proctype sender() provided (!(is_dead && _pid == 0))
{
	byte position, slot, seen, word, count, i;
	bool unclaimed;

	do
	:: rq_claim();
		atomic { forbid(missed_receive, !word && owed[_pid]); owed[_pid] = 0; position = 0 };
		if
		:: !word
		:: d_step { /* rq_spend() */
			word -> forbid(wrong_claim, claims[slot] != word);
			claims[slot] = with_state(word, SPENT);
			has_completion[slot] = true;
			word = 0; slot = 0
		}
		:: d_step { word && withdrawals < WITHDRAWALS -> withdrawals++ };
			rq_return(); /* responder_withdraw() */
			d_step { word = 0; slot = 0 }
		fi
	od
}

active proctype owner()
{
	chan free_slots = [SLOTS] of { byte };
	byte tail = SLOTS, slot;

	d_step {
		for (slot : 0 .. SLOTS - 1) { free_slots!slot };
		slot = 0
	};
	do
	:: d_step { /* post_one() */
		tail < SLOTS + POSTS && len(free_slots) > SLOTS - MAX_WR;
		free_slots?slot;
		positions[slot] = tail
	};
		d_step {
			cells[tail % SLOTS] = tail * 16 + slot;
			vacant = vacant | BIT(tail);
			offered = offered | BIT(tail);
			tail++; slot = 0
		}
#define rq_release(s) \
	d_step { s < SLOTS && has_completion[s % SLOTS] -> has_completion[s] = false; free_slots!s }
	:: rq_release(0)
	:: rq_release(1)
	:: rq_release(2)
	:: rq_release(3)
	od
}

/* forget_process(), rq_return_claims() */
active proctype engine()
{
	byte slot, word;

	d_step { is_dead = true; owed[0] = 0 };
	for (slot : 0 .. SLOTS - 1) {
		if
		:: d_step {
			state_of(claims[slot]) == HELD && holder_of(claims[slot]) == 0;
			word = claims[slot]
		};
			rq_return();
			word = 0
		:: state_of(claims[slot]) != HELD || holder_of(claims[slot]) != 0
		fi
	};
	atomic {
#ifndef NO_DEATH_COUNT
		returns++;
#endif
		offered = vacant
	}
}
