"""`fuser-dsl explain` and `compile`. They plan on meta tensors, so they need no data or GPU."""

from __future__ import annotations

from textwrap import indent
from typing import Any

import torch

import fuser_dsl
from fuser_dsl.language.explain import Kernel, Plan

from .cases import Case, Request, cases
from .output import counted, print_json, working


def explain(request: Request, with_code: bool, as_json: bool) -> None:
    with working():
        plans = [(case, _plan(case, case.backward)) for case in cases(request)]
    if as_json:
        print_json([case.describe() | _described(plan, with_code) for case, plan in plans])
        return
    for case, plan in plans:
        print(f"{case}: {plan}")
        for number, kernel in enumerate(plan.kernels):
            print(f"\nloops of kernel {number}:\n{indent(kernel.loop_nest, '  ')}")
            if with_code:
                print(f"\ncode of kernel {number}:\n{kernel.code}")
        print()


def precompile(request: Request, as_json: bool) -> None:
    reports = []
    with working():
        found = cases(request)
    for case in found:
        before = fuser_dsl.stats().compiles
        with working():
            plans = [_plan(case, False), *([_plan(case, True)] if case.backward else [])]
        for plan in plans:
            plan.precompile()
        kernels = sum(len(plan.kernels) for plan in plans)
        compiled = fuser_dsl.stats().compiles - before
        reports.append(case.describe() | {"kernels": kernels, "compiled": compiled})
        if not as_json:
            print(f"{case}: {counted(kernels, 'kernel')}, {compiled} newly compiled")
    if as_json:
        print_json(reports)


def _plan(case: Case, backward: bool) -> Plan:
    with case.blamed():
        inputs = case.make_inputs("meta")
        inputs = [x.requires_grad_(case.backward and x.is_floating_point()) for x in inputs]
        with torch.enable_grad():
            return case.fused.explain(
                *inputs, backward=backward, target=case.device, **case.keywords
            )


def _described(plan: Plan, with_code: bool) -> dict[str, Any]:
    def kernel(k: Kernel) -> dict[str, Any]:
        described = {
            "name": k.name,
            "scheduler": k.scheduler,
            "origin": k.origin,
            "origin_reason": k.origin_reason,
            "params": k.params and vars(k.params),
            "loop_nest": k.loop_nest,
            "launches": k.launches,
            "bytes_moved": k.bytes_moved,
            "resources": list(map(vars, k.resources)),
        }
        return described | ({"code": k.code} if with_code else {})

    costs = {name: getattr(plan, name) for name in ("bytes_moved", "least_bytes", "copies")}
    return {"kernels": list(map(kernel, plan.kernels)), "library_calls": plan.library_calls} | costs
