// Wide jobs first: each CPU that a job needs at once counts as time already waited.
#include <stdlib.h>

#include "bindings/policy.h"

static uint64_t head_start_ms;

void exports_policy_describe(policy_manifest_t *manifest) {
    // The caller frees what is returned, so all of it is allocated.
    types_setting_t *setting = malloc(sizeof *setting);
    policy_string_dup(&setting->name, "head-start");
    policy_string_dup(&setting->default_, "10m");
    policy_string_dup(&setting->help, "the waiting that each CPU counts for");
    *manifest = (policy_manifest_t){.settings = {setting, 1}};
    policy_string_dup(&manifest->name, "my-policy");
    policy_string_dup(&manifest->summary, "Wide jobs first.");
}

bool exports_policy_configure(policy_list_tuple2_string_string_t *settings, bool add_on, policy_string_t *error) {
    bool is_valid = units_parse_duration(&settings->ptr[0].f1, &head_start_ms, error);
    policy_list_tuple2_string_string_free(settings);
    return is_valid;
}

void exports_policy_observe(policy_instant_t now, policy_list_event_t *events) {
    for (size_t i = 0; i < events->len; i++) {
        if (events->ptr[i].tag != TYPES_EVENT_ASK_CHANGED) continue;
        types_ask_t *ask = &events->ptr[i].val.ask_changed;
        double cpus = ask->each.cpu_millis / 1e3 * (ask->gang ? ask->pending : 1);
        // The lowest goes first.
        lines_join(ask->id, 0, -(double)ask->priority, ask->waiting_since - cpus * head_start_ms);
    }
    policy_list_event_free(events);
}

bool exports_policy_schedule(policy_instant_t now, policy_instant_t *wake_at) {
    lines_serve(0);
    return false;  // It sets no time to be woken at.
}

bool exports_policy_explain(policy_job_id_t job, policy_string_t *reason) { return false; }

bool exports_policy_admit(policy_instant_t now, policy_job_id_t job, policy_rejection_t *rejection) { return true; }

void exports_policy_shares(policy_list_tuple2_string_resources_t *shares) { shares->len = 0; }
