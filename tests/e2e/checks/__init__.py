"""Requests and checks that several runs share."""
