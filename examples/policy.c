/* Call the library that policy.py describes, and time it.
 *
 *   cc -O2 examples/policy.c -Ipolicy -Lpolicy -lpolicy -lm -lpthread -o act && ./act
 */
#include <stdio.h>
#include <time.h>

#include "policy.h"

enum { CALLS = 100000 };

int main(void) {
  float observation[24];
  for (int i = 0; i < 24; i++) observation[i] = 1;
  const int64_t shape[] = {1, 24};
  dry_tensor input = {observation, DRY_F32, 2, shape}, action;

  policy_model *model = policy_open(1);
  clock_t start = clock();
  for (int call = 0; call < CALLS; call++) {
    if (policy_forward(model, &input, &action)) {
      fprintf(stderr, "%s\n", policy_error(model));
      policy_close(model);
      return 1;
    }
  }
  fprintf(stderr, "%.2f us for a call\n", 1e6 * (clock() - start) / CLOCKS_PER_SEC / CALLS);
  for (int i = 0; i < action.shape[1]; i++) printf("%.6f\n", ((float *)action.data)[i]);
  policy_close(model);
  return 0;
}
