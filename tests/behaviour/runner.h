/*
 * Declaring and running tests. A test file holds only TEST and TEST_EACH blocks; main() is in
 * runner.c and takes an optional wildcard pattern that selects tests by name.
 */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Lets a shared check blame the line of the test that called it. */
struct place {
	const char *file;
	int line;
};

#define HERE ((struct place){ __FILE__, __LINE__ })

/* Ends the running test as failed. Like every check, it is for the main thread only. */
_Noreturn void fail_at(struct place place, const char *format, ...)
	__attribute__((format(printf, 2, 3)));

/* Fails with a message unless @condition holds; static analysis knows that the test ends. */
#define require(condition, ...) ((condition) ? (void)0 : fail_at(HERE, __VA_ARGS__))

/* @row_name may be NULL. @row reaches @run as its state. */
void test_register(const char *name, const char *row_name, CMUnitTestFunction run, const void *row);

#define TEST(promise)                                                                              \
	static void promise(void **state);                                                         \
	__attribute__((constructor)) static void register_##promise(void)                          \
	{                                                                                          \
		test_register(#promise, NULL, promise, NULL);                                      \
	}                                                                                          \
	static void promise(__attribute__((unused)) void **state)

/* One test for each element of @table, which has a member `name`. The body sees it as `row`. */
#define TEST_EACH(promise, table)                                                                  \
	static void promise(__typeof__(&(table)[0]) row);                                          \
	static void run_##promise(void **state)                                                    \
	{                                                                                          \
		promise(*state);                                                                   \
	}                                                                                          \
	__attribute__((constructor)) static void register_##promise(void)                          \
	{                                                                                          \
		for (size_t i = 0; i < COUNT_OF(table); i++)                                       \
			test_register(#promise, (table)[i].name, run_##promise, &(table)[i]);      \
	}                                                                                          \
	static void promise(__typeof__(&(table)[0]) row)
