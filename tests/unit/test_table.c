/* The table that gives objects their numbers. */

#include "base/table.h"
#include "unit.h"

static struct table table;
static int objects[2];

static int clear(void **state)
{
	table_destroy(&table);
	memset(&table, 0, sizeof(table));
	return 0;
}

static void test_only_supplied_numbers_are_given(void **state)
{
	const uint32_t firsts[] = { TABLE_PAGE_CELLS - 1, (1 << 24) - 2 };

	assert_int_equal(table_insert(&table, objects), -ENOSPC);
	for (size_t i = 0; i < ARRAY_SIZE(firsts); i++) {
		table_supply(&table, firsts[i], 2);
		assert_int_equal(table_insert(&table, &objects[0]), firsts[i]);
		assert_int_equal(table_insert(&table, &objects[1]), firsts[i] + 1);
		assert_int_equal(table_insert(&table, objects), -ENOSPC);
		assert_ptr_equal(table_cell(&table, firsts[i])->object, &objects[0]);
		assert_ptr_equal(table_cell(&table, firsts[i] + 1)->object, &objects[1]);
	}
}

static void test_an_object_is_found_by_the_tag_of_its_present_life(void **state)
{
	assert_null(table_find(&table, 5, 7));
	table_supply(&table, 5, 1);
	assert_int_equal(table_insert(&table, &objects[0]), 5);
	table_cell(&table, 5)->tag = 7;
	assert_ptr_equal(table_find(&table, 5, 7), &objects[0]);
	assert_null(table_find(&table, 5, 8));
	assert_null(table_find(&table, 6, 7));

	table_remove(&table, 5);
	assert_null(table_find(&table, 5, 7));
	assert_int_equal(table_insert(&table, &objects[1]), 5);
	assert_null(table_find(&table, 5, 7));
}

static void test_freed_numbers_come_back_oldest_first(void **state)
{
	const uint32_t order[] = { 2, 0, 3, 1 };

	table_supply(&table, 0, ARRAY_SIZE(order));
	for (size_t i = 0; i < ARRAY_SIZE(order); i++)
		table_insert(&table, objects);
	for (int lap = 0; lap < 2; lap++) {
		for (size_t i = 0; i < ARRAY_SIZE(order); i++)
			table_remove(&table, order[i]);
		for (size_t i = 0; i < ARRAY_SIZE(order); i++)
			assert_int_equal(table_insert(&table, objects), order[i]);
		assert_int_equal(table_insert(&table, objects), -ENOSPC);
	}
}

static void test_churn_rests_each_number_but_does_not_grow_the_table(void **state)
{
	static int free_from[TABLE_PAGE_CELLS];

	table_supply(&table, 0, 1 << 20);
	for (int round = 0; round < 5 * TABLE_PAGE_CELLS; round++) {
		int number = table_insert(&table, objects);

		assert_in_range(number, 0, TABLE_PAGE_CELLS - 1);
		assert_true(round >= free_from[number]);
		free_from[number] = round + 1000;
		table_remove(&table, number);
	}
}

#define TEST(function) cmocka_unit_test_teardown(function, clear)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(test_only_supplied_numbers_are_given),
		TEST(test_an_object_is_found_by_the_tag_of_its_present_life),
		TEST(test_freed_numbers_come_back_oldest_first),
		TEST(test_churn_rests_each_number_but_does_not_grow_the_table),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
